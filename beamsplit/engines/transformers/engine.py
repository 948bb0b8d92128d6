"""The transformers engine, for any device: continuous batching and a prefix cache."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import suppress

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.adapters import Adapters, LoadedAdapters
from beamsplit.engines.matchers import Matchers
from beamsplit.engines.protocol import SLOWEST_GPU_TOKENS_PER_S, EngineLoad
from beamsplit.engines.text import Detokenizer
from beamsplit.engines.transformers.batching.batchable import find_obstacle
from beamsplit.engines.transformers.batching.prefix_cache import PrefixCache
from beamsplit.engines.transformers.loading import load_model, start_model_thread
from beamsplit.engines.transformers.lora import LoraRunner
from beamsplit.engines.transformers.model import LoadedModel
from beamsplit.engines.transformers.runners import BatchedRunner, ModelRunner, PlainRunner
from beamsplit.engines.transformers.scheduler import ScheduledReply, Scheduler
from beamsplit.engines.transformers.spec import CAPACITY, TransformersArgs
from beamsplit.generation import Delta, Generation

logger = logging.getLogger(__name__)


class TransformersEngine:
    def __init__(self, checkpoint: Checkpoint) -> None:
        args = TransformersArgs.model_validate(checkpoint.settings.engine_args)
        self._checkpoint = checkpoint
        self._model = load_model(checkpoint, args)
        self._detokenizer = Detokenizer(checkpoint.tokenizer)
        self._matchers = Matchers(checkpoint)
        self._replies: set[ScheduledReply] = set()
        thread = start_model_thread(checkpoint, args)
        model = LoadedModel(self._model)
        reason = thread.submit(find_obstacle, model).result()
        self.batches = reason is None
        if reason:
            name = checkpoint.settings.name
            logger.info("Model %r runs with no batching or prefix cache: %s", name, reason)
        capacity = args.max_num_seqs or CAPACITY
        if self.batches and capacity > 1:
            thread.submit(model.store_weights_by_column).result()
        runner: ModelRunner = (BatchedRunner if self.batches else PlainRunner)(checkpoint, model)
        adapters, lora = Adapters(checkpoint), LoraRunner(runner, model)
        self.failed_adapters = adapters.faults
        self.adapters, self._lora = LoadedAdapters(adapters, lora.load), lora
        self.prefixes = PrefixCache(args.prefix_cache_bytes if self.batches else 0)
        self._scheduler = Scheduler(lora, self.prefixes, capacity, thread)

    @property
    def load(self) -> EngineLoad:
        """The KV cache has no fixed size, so only the queue is reported."""
        queued = [reply.generation for reply in list(self._replies) if not reply.answering]
        return EngineLoad(sum(generation.prompt_tokens for generation in queued))

    @property
    def steps(self) -> int:
        return self._scheduler.passes

    def estimate_step_s(self, tokens: int) -> float:
        """Assumes a GPU. A CPU is slower, but there the replica can see that it is not hung."""
        return tokens / SLOWEST_GPU_TOKENS_PER_S

    async def generate(self, generation: Generation) -> AsyncGenerator[Delta]:
        if generation.adapter:
            # The runner holds it weakly, so this keeps it for as long as the reply runs.
            self._lora.in_use[generation.adapter] = _held = await self.adapters.get(
                generation.adapter
            )
        loop, grammar = asyncio.get_running_loop(), generation.grammar
        matcher = await asyncio.to_thread(self._matchers.start, generation) if grammar else None
        outbox: asyncio.Queue[Delta | Exception] = asyncio.Queue()

        def send(message: Delta | Exception) -> None:
            # The loop may have closed since the client hung up.
            with suppress(RuntimeError):
                loop.call_soon_threadsafe(outbox.put_nowait, message)

        reply = ScheduledReply(generation, self._detokenizer.start(generation), matcher, send)
        self._replies.add(reply)
        self._scheduler.add(reply)
        try:
            while isinstance(message := await outbox.get(), Delta):
                yield message
                if message.finish_reason:
                    return
            raise message
        finally:
            reply.ended = True
            self._replies.remove(reply)

    async def check_health(self) -> None:
        """Always passes. The model lives in this process, so it cannot die alone."""
