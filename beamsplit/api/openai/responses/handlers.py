"""`POST /v1/responses`: OpenAI's Responses API."""

from dataclasses import replace
from functools import partial
from typing import Annotated

import orjson
from fastapi import APIRouter, Header, Response

from beamsplit.api.http.answers import describe_responses, respond
from beamsplit.api.http.body import BodyRoute
from beamsplit.api.http.context import Context
from beamsplit.api.http.sse import EventStream, JsonReply, write_once
from beamsplit.api.openai.logprobs import TokenText
from beamsplit.api.openai.responses import stored
from beamsplit.api.openai.responses.history import History
from beamsplit.api.openai.responses.request import ResponsesRequest
from beamsplit.api.openai.responses.shapes import InputTokenCount, ResponseObject
from beamsplit.api.openai.responses.writer import OVERFLOW, ResponseWriter
from beamsplit.errors import ApiError, InvalidRequest
from beamsplit.pipeline.request import Request

PARAM_NAMES = {"messages": "input", "tool_call_id": "call_id", "response_format": "text.format"}

router = APIRouter(route_class=BodyRoute)


@router.post("/v1/responses", responses=describe_responses(ResponseObject))
async def create_response(
    request: ResponsesRequest,
    context: Context,
    originator: Annotated[str | None, Header(include_in_schema=False)] = None,
) -> Response:
    """Answer a list of input items, streamed or whole, and store the response."""
    resolver, lifetime = context.gateway.resolver, context.lifetime
    history = History(request, context)
    request, neutral = await _translate(history, context)
    # Older releases of Codex know an overflow only in a stream. Other clients expect the 400.
    is_codex = originator is not None or request.client_metadata is not None
    expected = None
    if request.stream and resolver.is_route(request.model, context.caller):
        expected = await resolver.pick(neutral, lifetime)

    async def write() -> Response:
        try:
            reply = await context.gateway.answer(neutral, lifetime)
        except InvalidRequest as error:
            if not (is_codex and request.stream and error.code == OVERFLOW):
                raise
            lifetime.usage.end(error.status, error)
            error.param = context.name_param(error.param or "input")
            model = await resolver.pick(replace(neutral, model=lifetime.usage.model), lifetime)
            return EventStream(
                partial(write_once, ResponseWriter(request, model, None).write_failure(error))
            )
        tokens = await TokenText.wanted_by(request, reply.model)
        writer = ResponseWriter(request, reply.model, tokens, history)
        if request.stream:
            events = partial(writer.stream, reply)
            return EventStream(events, writer.write_failure, writer.keep_alive)
        return JsonReply(await writer.write_whole(reply))

    def failure(error: ApiError) -> bytes:
        """Writes the failure of a stream that opened, but that no model of its route answered."""
        assert expected
        return ResponseWriter(request, expected, None).write_failure(error)

    return await respond(neutral, context, write, failure)


@router.post("/v1/responses/input_tokens")
async def count_input_tokens(request: ResponsesRequest, context: Context) -> InputTokenCount:
    """Count the tokens of a request's prompt, images included, without waking the model."""
    _, neutral = await _translate(History(request, context), context)
    _, prepared = await context.gateway.preview(neutral, context.lifetime)
    return InputTokenCount(object="response.input_tokens", input_tokens=prepared.tokens)


async def _translate(history: History, context: Context) -> tuple[ResponsesRequest, Request]:
    """Gives the request with its stored history, in this protocol's form and in the pipeline's."""
    context.param_names = PARAM_NAMES
    request = (await history.load()).apply_configuration()
    neutral = request.to_request(await context.translate(request.conversation))
    gateway, previous = context.gateway, request.previous_response_id
    if previous and gateway.resolver.is_route(request.model, context.caller):
        found = await gateway.store.responses.read([previous], context.caller.owner, ("response",))
        if found:
            neutral = replace(neutral, last_model=orjson.loads(found[previous][0])["model"])
    return request, neutral


router.include_router(stored.router)
