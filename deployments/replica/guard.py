"""Stands between a replica and its engine: it watches for a hang, and puts suspects on trial."""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import nullcontext
from typing import Any

from beamsplit.engines.protocol import make_ask
from beamsplit.errors import ReplicaLost
from beamsplit.generation import Delta, Generation, PoolingInput, Retry, Sampling, Sink, Vectors
from beamsplit.settings import ModelSettings
from deployments.replica.trials import Trials
from deployments.replica.watchdog import Watchdog

# Every vocabulary has a token with this id.
PROBE_TOKENS = (1,)


class EngineGuard:
    def __init__(
        self,
        engine: Any,
        model: ModelSettings,
        record_trial: Callable[[str], Awaitable[object]],
        on_loss: Callable[[str], object],
    ) -> None:
        """`on_loss` is told why the engine can serve no more."""
        self._engine, self._on_loss, self._pools = engine, on_loss, False
        self._probe_text = "" if model.spec.takes_token_ids else "a"
        self._watchdog = Watchdog(
            engine, model.hang_timeout_s, bool(model.gpus), self._probe, on_loss
        )
        self._trials = Trials(record_trial, self._check_engine)

    async def write_reply(self, generation: Generation, sink: Sink) -> None:
        if not (generation.retry and generation.retry.suspect):
            return await self._write_watched(generation, sink)
        async with self._trials.wait_for_trial(generation.retry) as trial:

            def count_tokens(delta: Delta) -> None:
                trial.tokens += len(delta.token_ids)
                sink(delta)

            return await self._write_watched(generation, count_tokens)

    async def pool(self, inputs: Sequence[PoolingInput], retry: Retry | None) -> Vectors:
        self._pools = True
        async with self._trials.wait_for_trial(retry) if retry and retry.suspect else nullcontext():
            with self._watchdog.track(sum(item.tokens for item in inputs)) as record_output:
                vectors: Vectors = await self._engine.pool(inputs)
                record_output()
                return vectors

    async def _write_watched(self, generation: Generation, sink: Sink) -> None:
        tokens = generation.prompt_tokens + len(generation.progress.token_ids)
        with self._watchdog.track(tokens) as record_output:

            def report(delta: Delta) -> None:
                record_output()
                sink(delta)

            await make_ask(self._engine)(
                generation, sink if self._watchdog.reports_steps else report
            )

    async def _probe(self) -> None:
        if self._pools:
            await self._engine.pool([PoolingInput(PROBE_TOKENS)])
        else:
            sampling = Sampling(max_tokens=1, temperature=0)
            generation = Generation("probe", PROBE_TOKENS, sampling, self._probe_text)
            await make_ask(self._engine)(generation, lambda delta: None)

    async def _check_engine(self) -> None:
        """Returns once the engine has answered a probe, or refused it without dying."""
        with self._watchdog.track(len(PROBE_TOKENS)):
            try:
                await self._probe()
            except ReplicaLost as loss:
                self._on_loss(str(loss))
            except Exception:
                return
