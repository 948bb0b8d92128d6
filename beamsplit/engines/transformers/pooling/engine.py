"""The transformers engine for embedding and reranking. Requests share its forward passes."""

import asyncio
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.protocol import SLOWEST_GPU_TOKENS_PER_S, EngineLoad
from beamsplit.engines.transformers.loading import start_model_thread
from beamsplit.engines.transformers.pooling.encoder import Encoder
from beamsplit.engines.transformers.spec import TransformersArgs
from beamsplit.errors import Overloaded
from beamsplit.generation import PoolingInput, Vectors


class Budget(NamedTuple):
    step_tokens: int
    """How much is read before the inputs that arrived meanwhile get their turn."""
    padding_tokens: int
    """How much padding costs about as much as another forward pass."""


ON_CPU, ON_GPU = Budget(1024, 48), Budget(16_384, 4096)


class PoolingJob(NamedTuple):
    item: PoolingInput
    vector: asyncio.Future[Vectors]


class TransformersPoolingEngine:
    """Embeds or reranks in shared batches.

    Nothing waits for a batch to fill: each step takes what arrived during the one before."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        args = TransformersArgs.model_validate(checkpoint.settings.engine_args)
        self._encoder = Encoder(checkpoint, args)
        self._budget = ON_CPU if self._encoder.device.type == "cpu" else ON_GPU
        self._thread = start_model_thread(checkpoint, args)
        self._calls: deque[deque[PoolingJob]] = deque()
        self._stepping: asyncio.Task[None] | None = None
        self._queued_tokens = self.steps = 0

    @property
    def load(self) -> EngineLoad:
        return EngineLoad(self._queued_tokens)

    def estimate_step_s(self, tokens: int) -> float:
        """Assumes a GPU. A CPU is slower, but there the replica can see that it is not hung."""
        return min(tokens, self._budget.step_tokens) / SLOWEST_GPU_TOKENS_PER_S

    async def pool(self, inputs: Sequence[PoolingInput]) -> Vectors:
        loop, tokens = asyncio.get_running_loop(), sum(item.tokens for item in inputs)
        jobs = [PoolingJob(item, loop.create_future()) for item in inputs]
        self._calls.append(deque(jobs))
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_until_idle())
        self._queued_tokens += tokens
        try:
            return np.stack(await asyncio.gather(*(job.vector for job in jobs)))
        finally:
            self._queued_tokens -= tokens
            for job in jobs:
                job.vector.cancel()

    async def check_health(self) -> None:
        """Always passes. The model lives in this process, so it cannot die alone."""

    async def _step_until_idle(self) -> None:
        while jobs := self._take_jobs():
            for batch in split_batches(jobs, self._budget.padding_tokens):
                await self._run(batch)
                self.steps += 1

    def _take_jobs(self) -> list[PoolingJob]:
        """Takes the next step's jobs from each call in rotation.

        One query thus does not wait for a whole corpus."""
        jobs: list[PoolingJob] = []
        tokens = 0
        while self._calls and tokens < self._budget.step_tokens:
            call = self._calls.popleft()
            if (job := call.popleft()).vector.done():
                continue
            jobs.append(job)
            tokens += job.item.tokens
            if call:
                self._calls.append(call)
        return jobs

    async def _run(self, batch: list[PoolingJob]) -> None:
        try:
            work = self._thread.submit(self._encoder.run, [job.item for job in batch])
            vectors = await asyncio.wrap_future(work)
        except Exception as error:
            if len(batch) == 1:
                _fail(batch[0], error)
                return
            vectors = None
        if vectors is None:
            # Running each alone shows whose fault it was, and needs less memory.
            for job in batch:
                await self._run([job])
            return
        for job, vector in zip(batch, vectors, strict=True):
            if not job.vector.done():
                job.vector.set_result(vector)


def split_batches(jobs: list[PoolingJob], padding_tokens: int) -> Iterator[list[PoolingJob]]:
    """Groups inputs of one kind and of like length. A batch is padded to its first."""
    batch: list[PoolingJob] = []
    padding = 0
    for job in sorted(jobs, key=lambda job: (job.item.image is None, -job.item.tokens)):
        if batch:
            first = batch[0].item
            padding += first.tokens - job.item.tokens
            if padding > padding_tokens or (first.image is None) != (job.item.image is None):
                yield batch
                batch, padding = [], 0
        batch.append(job)
    yield batch


def _fail(job: PoolingJob, error: Exception) -> None:
    if isinstance(error, torch.OutOfMemoryError):
        error = Overloaded("The model is out of memory; try again, or send less.")
    if not job.vector.done():
        job.vector.set_exception(error)
