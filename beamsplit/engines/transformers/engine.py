"""The transformers engine: any device, no batching. Replies take turns a token at a time."""

import asyncio
import inspect
from collections.abc import AsyncGenerator, Generator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import llguidance
import torch

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.text import Detokenizer
from beamsplit.engines.transformers.loading import load_model, thread_count
from beamsplit.engines.transformers.model_inputs import model_inputs
from beamsplit.engines.transformers.sampler import Sampler
from beamsplit.engines.transformers.spec import TransformersArgs
from beamsplit.errors import Overloaded
from beamsplit.generation import Delta, Generation, Grammar

# Prefill is chunked, so that a long prompt does not stall the other replies.
PREFILL_TOKENS = 512


class TransformersEngine:
    def __init__(self, checkpoint: Checkpoint) -> None:
        args = TransformersArgs.model_validate(checkpoint.settings.engine_args)
        self._checkpoint = checkpoint
        self._model = load_model(checkpoint, args)
        self._detokenizer = Detokenizer(checkpoint.tokenizer)
        accepted = inspect.signature(self._model.forward).parameters
        self._cache_key = "cache" if "cache" in accepted else "past_key_values"
        self._options = {"logits_to_keep": 1} if "logits_to_keep" in accepted else {}
        # One thread with a first-in, first-out queue is the whole scheduler.
        self._thread = ThreadPoolExecutor(
            1, initializer=torch.set_num_threads, initargs=(thread_count(checkpoint, args),)
        )

    async def generate(self, generation: Generation) -> AsyncGenerator[Delta]:
        loop, grammar = asyncio.get_running_loop(), generation.grammar
        matcher = await asyncio.to_thread(self._matcher, grammar) if grammar else None
        steps = self._steps(generation, matcher)
        while True:
            try:
                delta = await loop.run_in_executor(self._thread, next, steps)
            except torch.OutOfMemoryError:
                raise Overloaded("The model is out of memory; try again, or send less.") from None
            if delta is not None:
                yield delta
                if delta.finish_reason:
                    return

    async def check_health(self) -> None:
        """The model lives in this process, so it cannot die alone."""

    def _matcher(self, grammar: Grammar) -> llguidance.LLMatcher:
        return llguidance.LLMatcher(self._checkpoint.vocabulary, grammar.llguidance, log_level=0)

    @torch.inference_mode()
    def _steps(
        self, generation: Generation, matcher: llguidance.LLMatcher | None
    ) -> Generator[Delta | None]:
        """Each `next` runs one forward pass: a chunk of prefill yields None, a token its delta."""
        text = self._detokenizer.start(generation)
        inputs = model_inputs(self._checkpoint, generation).to(self._model.device)
        inputs = inputs.to(self._model.dtype)
        sampler = Sampler(generation, inputs["input_ids"][0].tolist(), matcher)
        state: dict[str, Any] = {}
        if not generation.media:
            *pieces, inputs["input_ids"] = inputs["input_ids"].split(PREFILL_TOKENS, dim=1)
            for piece in pieces:
                self._forward(state, input_ids=piece)
                yield None
        logits = self._forward(state, **inputs)
        while True:
            token_id, logprob = sampler.pick(logits)
            yield text.feed([token_id], [logprob] if logprob else [])
            logits = self._forward(
                state, input_ids=torch.tensor([[token_id]], device=self._model.device)
            )

    def _forward(self, state: dict[str, Any], **inputs: Any) -> torch.Tensor:
        # Qwen2-VL keeps a reply's position offset on the model, which all replies share.
        base = self._model.base_model
        base.rope_deltas = state.get("rope_deltas")
        inputs[self._cache_key] = state.get("cache")
        output = self._model(**inputs, **self._options, use_cache=True)
        state.update(cache=getattr(output, self._cache_key), rope_deltas=base.rope_deltas)
        logits: torch.Tensor = output.logits[0, -1]
        return logits
