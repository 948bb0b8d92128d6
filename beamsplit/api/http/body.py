"""Parses and validates an endpoint's JSON body, off the event loop if that would take long."""

import codecs
from collections.abc import Callable, Coroutine, Iterable
from functools import cache
from typing import Any, get_type_hints

import regex
from fastapi import APIRouter, Request, Response
from fastapi.routing import APIRoute
from pydantic import BaseModel, TypeAdapter, ValidationError
from pydantic_core import SchemaValidator, from_json
from starlette.types import ASGIApp, Receive, Scope, Send

from beamsplit.api.http.context import RequestContext
from beamsplit.api.http.errors import explain_invalid_body
from beamsplit.errors import InvalidRequest
from beamsplit.runtime.offload import offload

LONE_SURROGATE = regex.compile(
    rb"\\u(?i:d[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f][0-9a-f]{2})"
)
"""Half of an emoji's two escapes, which a client leaves when it cuts a UTF-16 string short."""
PARSE_BYTE_S = 5e-10
USUAL_TYPES = ("application/json", "application/json; charset=utf-8")


def parse_json(body: bytes) -> Any:
    """Parses a JSON body. On a photo's base64, pydantic's parser is six times as fast as orjson."""
    # Windows' editors, and .NET's writers, start UTF-8 with a byte order mark.
    body = body.removeprefix(codecs.BOM_UTF8)
    try:
        return from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError as error:
        if "hex escape" not in str(error):
            raise
    return from_json(mend_surrogates(body), allow_inf_nan=False, cache_strings=False)


def mend_surrogates(body: bytes) -> bytes:
    # With escaped backslashes respelt, every backslash that is left starts an escape.
    return LONE_SURROGATE.sub(rb"\\ufffd", body.replace(rb"\\", rb"\u005c"), concurrent=True)


def validate_body(value: Any, body_type: Any) -> Any:
    try:
        # Python code runs for each nested model, which lets go of the GIL now and then.
        return _build_validator(body_type).validate_python(value, from_attributes=True)
    except ValidationError as error:
        raise explain_invalid_body(error.errors(include_url=False), value) from None


class BoundedRequest(Request):
    """A request whose body `UploadMiddleware` has received and checked."""

    body_type: Any = None

    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            # Starlette's own join has an empty last piece, and so copies the body.
            self._body = b"".join([chunk async for chunk in self.stream() if chunk])
        return self._body

    async def json(self) -> Any:
        """Returns the validated model, if the endpoint takes one, so FastAPI need not validate."""
        body = self.scope["context"].body = await self.body()
        expected_s = self.scope["context"].parse_cost_s + PARSE_BYTE_S * len(body)
        return await offload(expected_s, self._validate, body)

    def _validate(self, body: bytes) -> Any:
        try:
            value = parse_json(body)
        except ValueError as error:
            raise InvalidRequest(f"The body is not JSON: {error}.") from None
        if self.body_type is None:
            return value
        valid = validate_body(value, self.body_type)
        return valid if isinstance(valid, BaseModel) else value


class BodyRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()
        body_type = self.body_field.field_info.annotation if self.body_field else None

        async def bounded(request: Request) -> Response:
            request = BoundedRequest(request.scope, request.receive)
            request.body_type = body_type
            return await handler(request)

        return bounded


class ShortcutMiddleware:
    """Calls a plain endpoint directly, since FastAPI's dispatch costs as much as a short prompt.

    A plain endpoint takes a JSON body, the context and perhaps headers, and returns a `Response`.
    FastAPI serves every other, and any request with an unusual `Content-Type`."""

    def __init__(self, app: ASGIApp, routers: Iterable[APIRouter]) -> None:
        self._app = app
        routes = (route for router in routers for route in router.routes)
        self._routes = {r.path: r for r in routes if isinstance(r, BodyRoute) and _is_plain(r)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = None
        if scope.get("method") == "POST":
            route = self._routes.get(scope["path"].removeprefix(scope.get("root_path", "")))
        if route is None:
            return await self._app(scope, receive, send)
        request = BoundedRequest(scope, receive)
        headers, takes = request.headers, route.dependant
        if headers.get("content-type") not in USUAL_TYPES or headers.get("content-length") == "0":
            return await self._app(scope, receive, send)
        request.body_type = takes.body_params[0].field_info.annotation
        named = {field.name: headers.get(field.alias) for field in takes.header_params}
        response = await route.endpoint(await request.json(), scope["context"], **named)
        await response(scope, receive, send)
        return None


def _is_plain(route: APIRoute) -> bool:
    takes = route.dependant
    if route.methods != {"POST"} or len(takes.body_params) != 1 or len(takes.dependencies) != 1:
        return False
    body = takes.body_params[0].field_info.annotation
    plain = [body, RequestContext, *[str | None] * len(takes.header_params), Response]
    return list(get_type_hints(route.endpoint).values()) == plain


@cache
def _build_validator(body_type: Any) -> SchemaValidator:
    """Builds a validator that stops at a list's first wrong item.

    FastAPI's would report every one, however many."""
    schema = _make_fail_fast(TypeAdapter(body_type).core_schema)
    # Otherwise each model would keep the validator that its class already has.
    return SchemaValidator(schema, _use_prebuilt=False)


def _make_fail_fast(node: Any) -> Any:
    if type(node) in (list, tuple):
        return type(node)(map(_make_fail_fast, node))
    if type(node) is not dict:
        return node
    copy = {key: _make_fail_fast(value) for key, value in node.items()}
    has_items = node.keys() & {"items_schema", "values_schema"}
    return copy | {"fail_fast": True} if has_items else copy
