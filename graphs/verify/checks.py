"""What each model is asked. A check judges only the reply's form, so any weights can pass it."""

from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import BaseModel, Field

from graphs.verify import samples
from graphs.verify.client import Client
from graphs.verify.replies import Card, CheckFailed, ReceivedReply, parse

TEXT_TOKENS = 32
JSON_TOKENS = 512
TOOL = "get_weather"


class Skipped(Exception):
    """Why a check can be neither passed nor failed."""


# Every value is bounded, so that even random weights come to the closing brace.
class Weather(BaseModel, extra="forbid"):
    city: str = Field(max_length=16)


class Capital(BaseModel, extra="forbid"):
    capital: str = Field(max_length=16)
    in_europe: bool


async def ask(
    client: Client,
    card: Card,
    content: str | list[dict[str, Any]],
    max_tokens: int = TEXT_TOKENS,
    *,
    stream: bool = True,
    **fields: Any,
) -> ReceivedReply:
    """Sends one message, and checks what must hold for every reply."""
    if card.max_model_len:
        max_tokens = min(max_tokens, card.max_model_len // 2)
    send = client.fetch_streamed if stream else client.fetch_whole
    reply = await send(
        {
            "model": card.id,
            "messages": [{"role": "user", "content": content}],
            "max_tokens": max_tokens,
            "temperature": 0,
            "chat_template_kwargs": {"enable_thinking": False},
            **fields,
        }
    )
    usage = reply.usage
    card.require_own(reply.model)
    if usage.completion_tokens > max_tokens:
        raise CheckFailed(
            f"the reply has {usage.completion_tokens} tokens; the limit was {max_tokens}"
        )
    if usage.total_tokens != usage.prompt_tokens + usage.completion_tokens:
        raise CheckFailed(f"the usage does not add up: {usage}")
    if "tools" not in fields and (reply.calls or reply.finish_reason == "tool_calls"):
        raise CheckFailed("the reply is a tool call, though no tool was offered")
    return reply


async def chat(client: Client, card: Card) -> ReceivedReply:
    return await ask(client, card, "What is the capital of France?", stream=False)


async def stream(client: Client, card: Card) -> ReceivedReply:
    return await ask(client, card, "Count from 1 to 20.")


async def tool_call(client: Client, card: Card) -> ReceivedReply:
    function = {
        "name": TOOL,
        "description": "Get the weather in a city.",
        "parameters": Weather.model_json_schema(),
        "strict": True,
    }
    reply = await ask(
        client,
        card,
        "What is the weather in Paris?",
        JSON_TOKENS,
        tools=[{"type": "function", "function": function}],
        tool_choice={"type": "function", "function": {"name": TOOL}},
    )
    _require_finish(reply, "tool_calls")
    if (names := [call.name for call in reply.calls]) != [TOOL]:
        raise CheckFailed(f"expected one call to {TOOL}; got {names}")
    if not reply.calls[0].id:
        raise CheckFailed("the call has no id")
    parse(Weather, reply.calls[0].arguments, "the call's arguments object")
    return reply


async def json_schema(client: Client, card: Card) -> ReceivedReply:
    schema = {"name": "capital", "schema": Capital.model_json_schema(), "strict": True}
    reply = await ask(
        client,
        card,
        "What is the capital of France, and is it in Europe? Answer in JSON.",
        JSON_TOKENS,
        response_format={"type": "json_schema", "json_schema": schema},
    )
    _require_finish(reply, "stop")
    parse(Capital, reply.text, "the JSON")
    return reply


async def photo(client: Client, card: Card) -> ReceivedReply:
    return await _ask_about(client, card, "image", samples.make_photo(), "What color is the ball?")


async def clip(client: Client, card: Card) -> ReceivedReply:
    return await _ask_about(
        client, card, "video", samples.make_clip(), "Which way does the ball move?"
    )


def choose_checks(card: Card) -> dict[str, Callable[[Client, Card], Awaitable[ReceivedReply]]]:
    checks = [chat, stream, tool_call, json_schema]
    for modality, check in (("image", photo), ("video", clip)):
        if card.input_modalities is None or modality in card.input_modalities:
            checks.append(check)
    return {check.__name__: check for check in checks}


async def _ask_about(
    client: Client, card: Card, kind: str, url: str, question: str
) -> ReceivedReply:
    if card.input_modalities is None:
        raise Skipped(f"the server does not say whether this model takes {kind}s")
    text = {"type": "text", "text": question}
    reply = await ask(client, card, [{"type": f"{kind}_url", f"{kind}_url": {"url": url}}, text])
    # A route might send the text alone to another model, with another template.
    without = await ask(client, Card(id=reply.model), [text], max_tokens=1)
    if reply.usage.prompt_tokens <= without.usage.prompt_tokens:
        raise CheckFailed(f"the {kind} added no tokens to the prompt, so the model did not see it")
    return reply


def _require_finish(reply: ReceivedReply, expected: str) -> None:
    tokens = reply.usage.completion_tokens
    if reply.finish_reason == "length" and reply.reasoning:
        raise Skipped(f"the model used up its {tokens} tokens on reasoning")
    if reply.finish_reason != expected:
        raise CheckFailed(
            f"the reply ended with {reply.finish_reason!r} after {tokens} tokens, "
            f"not with {expected!r}: {reply.text[:200]}"
        )
