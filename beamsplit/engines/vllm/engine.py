"""The vLLM engine, through `AsyncLLM` alone. vLLM makes tokens; the text is made here."""

import asyncio
import dataclasses
import logging
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing

from vllm.outputs import RequestOutput

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.adapters import Adapters
from beamsplit.engines.matchers import Matchers
from beamsplit.engines.protocol import TOO_COMPLEX
from beamsplit.engines.text import Detokenizer
from beamsplit.engines.vllm.base import VllmBase
from beamsplit.engines.vllm.internals import keeps_logprobs_apart
from beamsplit.engines.vllm.lora.requests import LoraRequests, build_lora_arguments
from beamsplit.engines.vllm.prompt import build_tokens_prompt
from beamsplit.engines.vllm.resume import ResumedReply, generate_in_runs
from beamsplit.engines.vllm.sampling import (
    build_sampling_params,
    read_prompt_logprobs,
    read_reply_logprobs,
)
from beamsplit.errors import ApiError, InvalidRequest, context_overflow
from beamsplit.generation import Delta, Generation

logger = logging.getLogger(__name__)


class VllmEngine(VllmBase):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._name = checkpoint.settings.name
        self._detokenizer = Detokenizer(checkpoint.tokenizer)
        self._matchers = Matchers(checkpoint)
        adapters = Adapters(checkpoint)
        self.failed_adapters = adapters.faults
        super().__init__(
            checkpoint, **build_lora_arguments(adapters, checkpoint.settings.engine_args)
        )
        self._loras = LoraRequests(self._llm, adapters)
        self.max_model_len: int = self._llm.model_config.max_model_len
        if self.max_model_len < checkpoint.max_model_len:
            logger.warning(
                "Model %r holds %d tokens, not its checkpoint's %d: no more fit in memory.",
                *(self._name, self.max_model_len, checkpoint.max_model_len),
            )

    async def generate(self, generation: Generation) -> AsyncGenerator[Delta]:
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
            yield text.finish("length")
            return
        source = self._resume if generation.progress.token_ids else self._stream_outputs
        with self._track_call(tokens) as dequeue:
            async with aclosing(source(generation)) as outputs:
                made = None
                async for output in outputs:
                    is_first, made = made is None, output.outputs[0]
                    dequeue()
                    delta = text.feed(made.token_ids, read_reply_logprobs(made, generation))
                    if is_first and output.num_cached_tokens:
                        delta = dataclasses.replace(delta, cached_tokens=output.num_cached_tokens)
                    if is_first and generation.scores_prompt:
                        scores = await asyncio.to_thread(read_prompt_logprobs, output, generation)
                        delta = dataclasses.replace(delta, prompt_logprobs=scores)
                    yield delta
                    if delta.finish_reason:
                        return
            yield text.finish("length" if made and made.finish_reason == "length" else "stop")

    async def _resume(self, generation: Generation) -> AsyncGenerator[RequestOutput]:
        matcher = await asyncio.to_thread(self._matchers.start, generation)
        reply = ResumedReply(generation, matcher, self._checkpoint.vocab_size)
        async with aclosing(generate_in_runs(reply, self._stream_outputs)) as outputs:
            async for output in outputs:
                yield output

    async def _stream_outputs(self, generation: Generation) -> AsyncGenerator[RequestOutput]:
        lora = await self._loras.load(generation.adapter) if generation.adapter else None
        # A request that was abandoned early leaves its images marked as sent. The next one with
        # those images fails before its first token, and that clears the mark.
        for _ in range(2 if generation.media else 1):
            begun = False
            unrendered = build_tokens_prompt(self._checkpoint, generation)
            (prompt,) = await self._llm.renderer.render_cmpl_async([unrendered])
            outputs = self._llm.generate(
                prompt, build_sampling_params(generation), uuid.uuid4().hex, lora_request=lora
            )
            async with aclosing(outputs):
                async for output in outputs:
                    made = output.outputs[0]
                    begun = begun or bool(made.token_ids)
                    if made.finish_reason in (None, "stop", "length"):
                        yield output
            if made.finish_reason in ("stop", "length"):
                return
            if begun:
                break
        if begun and generation.grammar:
            raise InvalidRequest(TOO_COMPLEX)
        raise ApiError(f"vLLM ended the reply early ({made.finish_reason}).")
