"""Writes a reply in the chat API's shapes, streamed or whole."""

from collections.abc import Iterator, Sequence

from beamsplit.api.http.sse import Json, Write
from beamsplit.api.openai.chat.request import ChatRequest
from beamsplit.api.openai.choices import list_choices
from beamsplit.api.openai.chunks import stream_chunks
from beamsplit.api.openai.logprobs import Logprobs, TokenText
from beamsplit.pipeline.reply import Choice, Finish, Reply, Update, make_id
from beamsplit.prompts.parsing.events import CallArguments, CallStart, Content, Event, Reasoning


class ChatWriter:
    def __init__(self, request: ChatRequest, reply: Reply, tokens: TokenText | None) -> None:
        self._head = request.write_head("chatcmpl-", reply) | reply.media_edits()
        self._request, self._reply = request, reply
        self._legacy = bool(request.functions)
        self._shows_reasoning = request.shows_reasoning()
        self._echo = request.read_echoed_text()
        self._tokens = tokens
        # vLLM puts the prompt's ids beside the choices, and SGLang puts them in each.
        self._about_prompt: Json = {}
        self._in_each_choice: Json = {}
        item = reply.inputs[0]
        if request.return_prompt_text:
            self._about_prompt["prompt_text"] = item.prompt.text
        if request.return_token_ids:
            self._about_prompt["prompt_token_ids"] = item.token_ids
        if request.return_prompt_token_ids:
            self._in_each_choice["prompt_token_ids"] = item.token_ids

    async def write_whole(self) -> Json:
        folded = await self._reply.whole()
        whole = {
            **self._head,
            "object": "chat.completion",
            "choices": list_choices(self._write_choice, folded, self._reply),
            "usage": self._reply.usage(),
            **self._about_prompt,
        }
        if self._tokens and (count := self._request.prompt_logprobs) is not None:
            whole["prompt_logprobs"] = self._tokens.write_ranked(folded[0].prompt_logprobs, count)
        return whole

    def _write_choice(self, index: int, choice: Choice) -> Json:
        return {
            "index": index,
            "message": self._write_message(choice),
            "logprobs": self._write_logprobs(choice.logprobs),
            "finish_reason": self._finish(choice.finish),
            "stop_reason": self._request.stop_reason(choice),
            **self._write_token_ids(choice.token_ids),
            **self._in_each_choice,
        }

    async def stream(self, write: Write) -> None:
        head = self._head | {"object": "chat.completion.chunk"}
        await stream_chunks(
            self._request, self._reply, write, head, self._write_chunks, self._about_prompt
        )

    def _write_chunks(self, update: Update, opening: bool) -> Iterator[Json]:
        def chunk(delta: Json, logprobs: Json | None = None, finish: str | None = None) -> Json:
            return {
                "index": update.choice,
                "delta": delta,
                "logprobs": logprobs,
                "finish_reason": finish,
            }

        if opening:
            yield chunk({"role": "assistant"}) | self._in_each_choice
            if self._echo:
                yield chunk({"content": self._echo})
        delta, ids = self._write_delta(update.events), self._write_token_ids(update.token_ids)
        if delta or update.logprobs or ids:
            yield chunk(delta, self._write_logprobs(update.logprobs)) | ids
        if update.finish:
            reason = self._request.stop_reason(update)
            yield chunk({}, finish=self._finish(update.finish)) | {"stop_reason": reason}

    def _write_token_ids(self, token_ids: Sequence[int]) -> Json:
        return {"token_ids": token_ids} if self._request.return_token_ids else {}

    def _write_delta(self, events: list[Event]) -> Json:
        delta: Json = {}
        calls: dict[int, Json] = {}
        for item in events:
            match item:
                case Content(text):
                    delta["content"] = delta.get("content", "") + text
                case Reasoning(text) if self._shows_reasoning:
                    delta["reasoning_content"] = delta.get("reasoning_content", "") + text
                case CallStart(index, name):
                    calls[index] = {"index": index, **_write_call(name, "")}
                case CallArguments(index, text):
                    call = calls.setdefault(index, {"index": index, "function": {"arguments": ""}})
                    call["function"]["arguments"] += text
        if self._legacy and 0 in calls:
            delta["function_call"] = calls[0]["function"]
        elif calls and not self._legacy:
            delta["tool_calls"] = list(calls.values())
        return delta

    def _write_message(self, choice: Choice) -> Json:
        content = self._echo + choice.content or (None if choice.calls else "")
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if choice.reasoning and self._shows_reasoning:
            message["reasoning_content"] = choice.reasoning
        calls = [_write_call(call.name, call.arguments) for call in choice.calls]
        if calls and self._legacy:
            message["function_call"] = calls[0]["function"]
        elif calls:
            message["tool_calls"] = calls
        return message

    def _finish(self, finish: Finish | None) -> str | None:
        return "function_call" if self._legacy and finish == "tool_calls" else finish

    def _write_logprobs(self, logprobs: Logprobs) -> Json | None:
        if self._tokens is None or not self._request.logprobs:
            return None
        return {"content": self._tokens.write_entries(logprobs), "refusal": None}


def _write_call(name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": make_id("call_"), "type": "function", "function": function}
