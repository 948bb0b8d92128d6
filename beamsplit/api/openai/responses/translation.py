"""Turns a request, with the stored items that it refers to, into the pipeline's."""

from dataclasses import replace

import orjson

from beamsplit.api.http.context import RequestContext
from beamsplit.api.openai.responses.history import History
from beamsplit.api.openai.responses.request import ResponsesRequest
from beamsplit.api.openai.responses.stored import charge_reads
from beamsplit.pipeline.request import Request

PARAM_NAMES = {"messages": "input", "tool_call_id": "call_id", "response_format": "text.format"}


async def translate_request(
    history: History, context: RequestContext
) -> tuple[ResponsesRequest, Request]:
    """Gives the request with its stored history, in this protocol's form and in the pipeline's."""
    context.param_names = PARAM_NAMES
    request = (await history.load()).apply_configuration()
    neutral = request.to_request(await context.translate(request.conversation))
    gateway, previous = context.gateway, request.previous_response_id
    if previous and gateway.resolver.is_route(request.model, context.caller):
        owner, charge = context.caller.owner, charge_reads(context)
        found = await gateway.store.responses.read([previous], owner, ("response",), charge)
        if found:
            neutral = replace(neutral, last_model=orjson.loads(found[previous][0])["model"])
    return request, neutral
