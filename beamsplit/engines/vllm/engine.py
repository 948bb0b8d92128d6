"""The vLLM engine, through `AsyncLLM` alone. vLLM makes tokens; the text is made here."""

import asyncio
import logging
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from vllm.outputs import RequestOutput

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.adapters import Adapters, LoadedAdapters
from beamsplit.engines.matchers import Matchers
from beamsplit.engines.protocol import TOO_COMPLEX
from beamsplit.engines.text import Detokenizer, ReplyText
from beamsplit.engines.vllm.base import VllmBase
from beamsplit.engines.vllm.calls import OnIds, OnOutput, VllmCall
from beamsplit.engines.vllm.internals import keeps_logprobs_apart, tap_batches
from beamsplit.engines.vllm.lora.requests import LoraLoader, build_lora_arguments
from beamsplit.engines.vllm.prompt import build_tokens_prompt
from beamsplit.engines.vllm.resume import ResumedReply, generate_in_runs
from beamsplit.engines.vllm.sampling import (
    build_sampling_params,
    read_prompt_logprobs,
    read_reply_logprobs,
)
from beamsplit.errors import ApiError, InvalidRequest, context_overflow
from beamsplit.generation import Delta, Generation, Logprob, Sink
from beamsplit.runtime.streams import iterate

logger = logging.getLogger(__name__)


class VllmEngine(VllmBase):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name = checkpoint.settings.name
        self._detokenizer = Detokenizer(checkpoint.tokenizer)
        self._matchers = Matchers(checkpoint)
        adapters = Adapters(checkpoint)
        self.failed_adapters = adapters.faults
        super().__init__(checkpoint, **build_lora_arguments(adapters, checkpoint.settings))
        tap_batches(self._llm)
        self.adapters = LoadedAdapters(adapters, LoraLoader(self._llm).load)
        self.max_model_len: int = self._llm.model_config.max_model_len
        if self.max_model_len < checkpoint.max_model_len:
            logger.warning(
                "Model %r holds %d tokens, not its checkpoint's %d: no more fit in memory.",
                *(self._name, self.max_model_len, checkpoint.max_model_len),
            )

    def generate(self, generation: Generation) -> AsyncGenerator[Delta]:
        return iterate(partial(self.write_reply, generation))

    async def write_reply(self, generation: Generation, sink: Sink) -> None:
        # The ingress checks this too, but learns a fitted length only after the replica starts.
        tokens = generation.prompt_tokens
        if tokens >= self.max_model_len:
            raise context_overflow(self.max_model_len, f"The prompt needs {tokens:,} tokens")
        config = self._llm.vllm_config
        if generation.sampling.logprob_token_ids and not keeps_logprobs_apart(config):
            raise InvalidRequest(
                f"logprob_token_ids needs vLLM's V2 model runner, which {self._name!r} is not on.",
                "logprob_token_ids",
            )
        text = self._detokenizer.start(generation)
        if tokens + len(generation.progress.token_ids) >= self.max_model_len:
            return sink(text.finish("length"))
        with self._track_call(tokens) as dequeue:
            writer = DeltaWriter(generation, text, sink, dequeue)
            if generation.progress.token_ids:
                await self._resume(generation, writer)
            elif generation.scores_prompt:
                await self._write_slowly(self._stream_outputs(generation), writer)
            else:
                await self._call(generation, writer.put, writer.on_ids)
            return writer.finish()

    async def _resume(self, generation: Generation, writer: "DeltaWriter") -> None:
        matcher = None
        if generation.grammar:
            matcher = await asyncio.to_thread(self._matchers.start, generation)
        reply = ResumedReply(generation, matcher, self._checkpoint.vocab_size)
        if reply.needs_checks:
            await self._write_slowly(generate_in_runs(reply, self._stream_outputs), writer)
        else:
            await self._call(reply.plan_next_run(), writer.put, writer.on_ids)

    async def _write_slowly(
        self, outputs: AsyncGenerator[RequestOutput], writer: "DeltaWriter"
    ) -> None:
        """For outputs that need work in a thread before they are written."""
        async with aclosing(outputs):
            async for output in outputs:
                await writer.read_prompt_scores(output)
                if writer.put(output):
                    return

    def _stream_outputs(self, generation: Generation) -> AsyncGenerator[RequestOutput]:
        return iterate(partial(self._call, generation))

    async def _call(
        self, generation: Generation, on_output: OnOutput, on_ids: OnIds | None = None
    ) -> None:
        lora = await self.adapters.get(generation.adapter) if generation.adapter else None
        # A request that was abandoned early leaves its images marked as sent. The next one with
        # those images fails before its first token, and that clears the mark.
        for _ in range(2 if generation.media else 1):
            unrendered = build_tokens_prompt(self._checkpoint, generation)
            prompt = await self._render(unrendered, bool(generation.media))
            call = VllmCall(on_output, on_ids)
            await call.run(self._llm, prompt, build_sampling_params(generation), lora)
            if not call.failure:
                return
            if call.has_begun:
                break
        if call.has_begun and generation.grammar:
            raise InvalidRequest(TOO_COMPLEX)
        raise ApiError(f"vLLM ended the reply early ({call.failure}).")


class DeltaWriter:
    """Turns one reply's outputs into deltas. Each `put` returns whether the reply has ended."""

    def __init__(
        self, generation: Generation, text: ReplyText, sink: Sink, on_first: Callable[[], object]
    ) -> None:
        self._generation, self._text, self._sink, self._on_first = generation, text, sink, on_first
        self._prompt_scores: tuple[Logprob, ...] = ()
        self._is_first, self._is_finished, self._is_full = True, False, False

    @property
    def on_ids(self) -> OnIds | None:
        """Logprobs come only with vLLM's own outputs."""
        return self._put_ids if self._generation.sampling.logprobs is None else None

    async def read_prompt_scores(self, output: RequestOutput) -> None:
        if self._is_first and self._generation.scores_prompt:
            read = partial(read_prompt_logprobs, output, self._generation)
            self._prompt_scores = await asyncio.to_thread(read)

    def put(self, output: RequestOutput) -> bool:
        made = output.outputs[0]
        delta = self._text.feed(made.token_ids, read_reply_logprobs(made, self._generation))
        if self._is_first:
            self._is_first, cached = False, output.num_cached_tokens or 0
            self._on_first()
            delta = replace(delta, cached_tokens=cached, prompt_logprobs=self._prompt_scores)
        self._is_full = made.finish_reason == "length"
        self._is_finished = delta.finish_reason is not None
        self._sink(delta)
        return self._is_finished

    def _put_ids(self, token_ids: list[int]) -> bool:
        delta = self._text.feed(token_ids)
        self._is_finished = delta.finish_reason is not None
        self._sink(delta)
        return self._is_finished

    def finish(self) -> None:
        """Ends a reply that vLLM ended for a reason of its own."""
        if not self._is_finished:
            self._sink(self._text.finish("length" if self._is_full else "stop"))
