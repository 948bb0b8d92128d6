"""Turns every kind of failure into an error envelope: the protocol's own, or else OpenAI's."""

from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from beamsplit.api.http.paths import guess_path
from beamsplit.errors import ApiError, InvalidRequest, quote
from beamsplit.runtime.cutoff import Cutoff


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorEnvelope(BaseModel):
    error: ErrorDetail


def make_envelope(error: ApiError) -> dict[str, Any]:
    detail = {"message": error.message, "type": error.type, "param": error.param}
    return {"error": {**detail, "code": error.code}}


def make_error_response(error: ApiError, scope: Mapping[str, Any]) -> JSONResponse:
    """Ends the request with this error."""
    scope["context"].lifetime.usage.end(error.status, error)
    headers = {"Retry-After": str(error.retry_after_s)} if error.retry_after_s else None
    return JSONResponse(scope.get("envelope", make_envelope)(error), error.status, headers)


class FaultMiddleware:
    """Answers any exception with an error.

    Through `requests`, a server that is stopping refuses new requests and ends the open ones."""

    def __init__(self, app: ASGIApp, requests: Cutoff) -> None:
        self._app, self._requests = app, requests

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        try:
            with self._requests.guard():
                await self._app(scope, receive, send)
        except Exception as error:
            await make_error_response(scope["context"].explain(error), scope)(scope, receive, send)


async def on_http_error(request: Request, error: HTTPException) -> JSONResponse:
    # FastAPI wraps whatever is raised while a body is read, our own errors included.
    if isinstance(error.__cause__, ApiError):
        return make_error_response(error.__cause__, request)
    message = f"{error.detail}: {request.method} {quote(request.url.path)}."
    if error.status_code == 404 and (meant := guess_path(request)):
        message += f" Did you mean {quote(meant)}?"
    fault = InvalidRequest(message)
    return JSONResponse(
        request.get("envelope", make_envelope)(fault), error.status_code, error.headers
    )


async def on_invalid_body(request: Request, error: RequestValidationError) -> JSONResponse:
    if isinstance(error.body, bytes):
        message = "Send the body as JSON, with the header 'Content-Type: application/json'."
        return make_error_response(InvalidRequest(message), request)
    sent = dict(request.query_params) if request.method == "GET" else error.body
    # FastAPI starts each location with "body" or "query".
    faults = [{**fault, "loc": fault["loc"][1:]} for fault in error.errors()]
    return make_error_response(explain_invalid_body(faults, sent), request)


def explain_invalid_body(faults: Sequence[Mapping[str, Any]], body: Any) -> InvalidRequest:
    # A union reports one fault for each of its members; the one that got furthest is the real one.
    located = [(_find_path(fault, body), fault) for fault in faults]
    path, fault = max(located, key=lambda pair: _measure_reach(*pair))
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:200]
    got = "" if fault["type"] == "missing" else f"; got {quote(fault['input'])}"
    message = f"{param or 'The body'}: {fault['msg'][:300]}{got}."
    return InvalidRequest(message, param or None)


def _measure_reach(
    path: Sequence[str | int], fault: Mapping[str, Any]
) -> tuple[int, bool, list[int]]:
    positions = [step for step in path if isinstance(step, int)]
    return len(path), not fault["type"].endswith("_type"), positions


def _find_path(fault: Mapping[str, Any], body: Any) -> Sequence[str | int]:
    """Finds the steps of a fault's location that are in the body, without pydantic's union
    labels."""
    path, steps = [], list(fault["loc"])
    for step in steps:
        in_list = isinstance(body, list) and isinstance(step, int)
        if in_list or (isinstance(body, dict) and step in body):
            path.append(step)
            body = body[step]
    if fault["type"] == "missing" and steps and path[-1:] != steps[-1:]:
        path.append(steps[-1])
    return path
