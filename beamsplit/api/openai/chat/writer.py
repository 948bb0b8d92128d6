"""Writes a reply in the chat API's shapes, streamed or whole."""

import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Any

from beamsplit.api.openai.chat.request import ChatRequest
from beamsplit.api.openai.chunks import chunk_events
from beamsplit.api.openai.logprobs import TokenText
from beamsplit.generation import Logprob
from beamsplit.pipeline.reply import Choice, Finish, Reply, Update, new_id
from beamsplit.prompts.parsing.parser import CallArguments, CallStart, Content, Event, Reasoning

Json = dict[str, Any]


class ChatWriter:
    def __init__(self, request: ChatRequest, model: str, tokens: TokenText | None) -> None:
        self._head = {"id": new_id("chatcmpl-"), "created": int(time.time()), "model": model}
        self._legacy = bool(request.functions)
        self._include_usage = request.stream_options.include_usage
        self._tokens = tokens

    async def whole(self, reply: Reply) -> Json:
        choices = [
            {
                "index": index,
                "message": self._message(choice),
                "logprobs": self._logprobs(choice.logprobs),
                "finish_reason": self._finish(choice.finish),
            }
            for index, choice in enumerate(await reply.whole())
        ]
        return {
            **self._head,
            "object": "chat.completion",
            "choices": choices,
            "usage": reply.usage(),
        }

    def stream(self, reply: Reply) -> AsyncGenerator[bytes]:
        head = {**self._head, "object": "chat.completion.chunk"}
        return chunk_events(reply, head, self._chunks, self._include_usage)

    def _chunks(self, update: Update, opening: bool) -> Iterator[Json]:
        def chunk(delta: Json, logprobs: Json | None = None, finish: str | None = None) -> Json:
            return {
                "index": update.choice,
                "delta": delta,
                "logprobs": logprobs,
                "finish_reason": finish,
            }

        if opening:
            yield chunk({"role": "assistant"})
        delta = self._delta(update.events)
        if delta or update.logprobs:
            yield chunk(delta, self._logprobs(update.logprobs))
        if update.finish:
            yield chunk({}, finish=self._finish(update.finish))

    def _delta(self, events: list[Event]) -> Json:
        delta: Json = {}
        calls: dict[int, Json] = {}
        for item in events:
            match item:
                case Content(text):
                    delta["content"] = delta.get("content", "") + text
                case Reasoning(text):
                    delta["reasoning_content"] = delta.get("reasoning_content", "") + text
                case CallStart(index, name):
                    calls[index] = {"index": index, **_call(name, "")}
                case CallArguments(index, text):
                    call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                    call["function"]["arguments"] += text
        if self._legacy and 0 in calls:
            delta["function_call"] = calls[0]["function"]
        elif calls and not self._legacy:
            delta["tool_calls"] = list(calls.values())
        return delta

    def _message(self, choice: Choice) -> Json:
        content = choice.content or (None if choice.calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        calls = [_call(call.name, call.arguments) for call in choice.calls]
        if calls and self._legacy:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls
        return message

    def _finish(self, finish: Finish | None) -> str | None:
        return "function_call" if self._legacy and finish == "tool_calls" else finish

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Json | None:
        if self._tokens is None:
            return None
        return {"content": [self._tokens.entry(logprob) for logprob in logprobs], "refusal": None}


def _call(name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": new_id("call_"), "type": "function", "function": function}
