"""`/v1/responses`: OpenAI's Responses API."""

from contextlib import nullcontext, suppress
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
from beamsplit.api.openai.responses import background, stored
from beamsplit.api.openai.responses.history import History
from beamsplit.api.openai.responses.request import ResponsesRequest
from beamsplit.api.openai.responses.shapes import DeletedResponse, InputTokenCount, ResponseObject
from beamsplit.api.openai.responses.writer import OVERFLOW, ResponseWriter
from beamsplit.errors import ApiError, InvalidRequest, NotFound

router = APIRouter(route_class=BodyRoute)


@router.post("/v1/responses", responses=describe_responses(ResponseObject))
async def create_response(
    request: ResponsesRequest,
    context: Context,
    originator: Annotated[str | None, Header(include_in_schema=False)] = None,
) -> Response:
    """Answer a list of input items, streamed or whole, and store the response."""
    if request.background:
        return await background.start_reply(request, context)
    resolver, lifetime = context.gateway.resolver, context.lifetime
    history = History(request, context)
    request, neutral = await history.translate()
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
    _, neutral = await History(request, context).translate()
    _, prepared = await context.gateway.preview(neutral, context.lifetime)
    return InputTokenCount(object="response.input_tokens", input_tokens=prepared.tokens)


@router.get("/v1/responses/{response_id}", response_model=ResponseObject)
async def retrieve(
    response_id: str, context: Context, stream: bool = False, starting_after: int = -1
) -> Response:
    """Get a stored response. Of a background response, `stream` gives the events instead."""
    if record := await background.find_reply(response_id, context):
        if stream:
            return background.stream_reply(response_id, starting_after, context)
        return await background.describe_reply(record, context)
    whole = await stored.retrieve(response_id, context)
    if stream:
        message = "Only a background response keeps its events, for an hour; leave out stream."
        raise InvalidRequest(message, "stream")
    return whole


@router.post("/v1/responses/{response_id}/cancel", response_model=ResponseObject)
async def cancel(response_id: str, context: Context) -> Response:
    """Stop a background response. One that has ended stays as it is."""
    if record := await background.find_reply(response_id, context):
        return await background.describe_reply(
            await background.cancel_reply(record, context), context
        )
    whole = await stored.retrieve(response_id, context)
    if not orjson.loads(whole.body)["background"]:
        raise InvalidRequest("Only a response that was made with background: true is cancelled.")
    return whole


@router.delete("/v1/responses/{response_id}", response_model=DeletedResponse)
async def delete(response_id: str, context: Context) -> Response:
    """Delete a stored response. Later responses of its conversation keep its items."""
    if record := await background.find_reply(response_id, context):
        await background.cancel_reply(record, context)
        await background.BACKGROUND.records(context.gateway).delete(response_id)
    with suppress(NotFound) if record else nullcontext():
        await context.gateway.store.responses.delete(response_id, context.caller.owner)
    return JsonReply({"id": response_id, "object": "response", "deleted": True})


router.include_router(stored.router)
