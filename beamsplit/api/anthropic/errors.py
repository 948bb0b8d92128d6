"""Anthropic's error envelope."""

from typing import Any, Literal

from pydantic import BaseModel

from beamsplit.errors import ApiError

TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    429: "rate_limit_error",
    503: "overloaded_error",
    504: "timeout_error",
}


class AnthropicErrorDetail(BaseModel):
    type: str
    message: str


class AnthropicError(BaseModel):
    type: Literal["error"]
    error: AnthropicErrorDetail


def make_envelope(error: ApiError) -> dict[str, Any]:
    kind = TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": _write_message(error)}}


def _write_message(error: ApiError) -> str:
    if error.code == "context_length_exceeded":
        # Claude Code compacts its history when it reads these words.
        return f"prompt is too long: {error.message}"
    # The envelope has no `param` for the field at fault, so the message must name it.
    if error.param and error.param not in error.message:
        return f"{error.param}: {error.message}"
    return error.message
