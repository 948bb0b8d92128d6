"""Turns every kind of failure into an error envelope: the protocol's own, or else OpenAI's."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

from fastapi import Request
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from beamsplit.api.http.paths import meant_path
from beamsplit.errors import ApiError, InvalidRequest, quoted, reportable


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None


class ErrorEnvelope(BaseModel):
    error: ErrorDetail


def envelope(error: ApiError) -> dict[str, Any]:
    detail = {"message": error.message, "type": error.type, "param": error.param}
    return {"error": {**detail, "code": error.code}}


def error_response(error: ApiError, scope: Mapping[str, Any] | None = None) -> JSONResponse:
    if scope and (exchange := scope.get("exchange")):
        exchange.error = error
    headers = {"Retry-After": str(error.retry_after_s)} if error.retry_after_s else None
    return JSONResponse((scope or {}).get("envelope", envelope)(error), error.status, headers)


def fault_for(error: Exception, scope: Scope) -> ApiError:
    """The error as this caller may be told it."""
    exchange = scope["exchange"]
    fault = reportable(error, exchange.request_id)
    if exchange.team:
        # Requests may share an error, as when they wait for one image.
        fault = copy.copy(fault)
        scope["app"].state.gateway.catalogue_for(exchange).names.hide_in(fault, exchange.model)
    return fault


class FaultMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except Exception as error:
            if scope["type"] != "http":
                raise
            fault = fault_for(error, scope)
            if fault.param:
                fault.param = scope["exchange"].protocol_param(fault.param)
            await error_response(fault, scope)(scope, receive, send)


async def on_http_error(request: Request, error: HTTPException) -> JSONResponse:
    # FastAPI wraps whatever is raised while a body is read, our own errors included.
    if isinstance(error.__cause__, ApiError):
        return error_response(error.__cause__, request)
    message = f"{error.detail}: {request.method} {quoted(request.url.path)}."
    if error.status_code == 404 and (meant := meant_path(request)):
        message += f" Did you mean {quoted(meant)}?"
    fault = InvalidRequest(message)
    return JSONResponse(request.get("envelope", envelope)(fault), error.status_code, error.headers)


async def on_invalid_body(request: Request, error: RequestValidationError) -> JSONResponse:
    if isinstance(error.body, bytes):
        message = "Send the body as JSON, with the header 'Content-Type: application/json'."
        return error_response(InvalidRequest(message), request)
    sent = dict(request.query_params) if request.method == "GET" else error.body
    # FastAPI starts each location with "body" or "query".
    faults = [{**fault, "loc": fault["loc"][1:]} for fault in error.errors()]
    return error_response(invalid_body(faults, sent), request)


def invalid_body(faults: Sequence[Mapping[str, Any]], body: Any) -> InvalidRequest:
    # A union reports one fault for each of its members; the one that got furthest is the real one.
    located = [(_path(fault, body), fault) for fault in faults]
    path, fault = max(located, key=lambda pair: _reach(*pair))
    param = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in path)[1:200]
    got = "" if fault["type"] == "missing" else f"; got {quoted(fault['input'])}"
    message = f"{param or 'The body'}: {fault['msg'][:300]}{got}."
    return InvalidRequest(message, param or None)


def _reach(path: Sequence[str | int], fault: Mapping[str, Any]) -> tuple[int, bool, list[int]]:
    places = [step for step in path if isinstance(step, int)]
    return len(path), not fault["type"].endswith("_type"), places


def _path(fault: Mapping[str, Any], body: Any) -> Sequence[str | int]:
    """The steps of a fault's location that are in the body, without pydantic's union labels."""
    path, steps = [], list(fault["loc"])
    for step in steps:
        in_list = isinstance(body, list) and isinstance(step, int)
        if in_list or (isinstance(body, dict) and step in body):
            path.append(step)
            body = body[step]
    if fault["type"] == "missing" and steps and path[-1:] != steps[-1:]:
        path.append(steps[-1])
    return path
