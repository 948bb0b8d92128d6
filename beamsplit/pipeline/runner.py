"""Runs prepared inputs on a model's replicas, and counts and times what comes back."""

import time
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from beamsplit.admission.holds import follow_holds
from beamsplit.admission.reservation import Reservation
from beamsplit.admission.usage import UsageRecord
from beamsplit.errors import ApiError, HandedOver, ReplicaLost
from beamsplit.generation import (
    Ask,
    Delta,
    Generation,
    PoolingInput,
    ProgressRecorder,
    Sink,
    Vectors,
)
from beamsplit.metrics import Metrics
from beamsplit.pipeline import sampling
from beamsplit.pipeline.backend import Backend
from beamsplit.pipeline.catalogue import Catalogue
from beamsplit.pipeline.failover import Failover
from beamsplit.pipeline.inputs import Input, generation_for, room_for_reply
from beamsplit.pipeline.limits import apply_limits
from beamsplit.pipeline.models import Model, PoolingModel
from beamsplit.pipeline.reply import Reply
from beamsplit.pipeline.request import Request
from beamsplit.runtime.packed import HeldChoice
from beamsplit.runtime.streams import run_together
from beamsplit.settings import Settings
from beamsplit.telemetry.stays import time_pooling, time_reply

# Recording a value costs as much as writing a chunk, so one gap in this many is recorded.
GAP_SAMPLING = 16
# Many inputs to pool go as several calls, which spread over the replicas and let others in between.
CALL_INPUTS = 32
CALL_TOKENS = 16_384
CALLS_AT_ONCE = 4


class Runner:
    def __init__(
        self, settings: Settings, catalogue: Catalogue, backend: Backend, metrics: Metrics
    ) -> None:
        self._catalogue, self._backend, self._metrics = catalogue, backend, metrics
        self._failover = partial(Failover, settings.ingress.max_failovers, metrics)

    async def generate(
        self,
        model: Model,
        inputs: Sequence[Input],
        request: Request,
        reservation: Reservation,
        usage: UsageRecord,
    ) -> Reply:
        """Checks that each input fits, reserves the tokens, and sets up `request.n` choices."""
        prompt, stated = sum(item.tokens for item in inputs), request.max_tokens
        sampling.check_prompt_logprobs(request, prompt)
        context = self._catalogue.max_model_len(model)
        rooms = [room_for_reply(model, context, item, request) for item in inputs]
        allowed = reservation.limit_reply(prompt, request.choices, stated, request.max_tokens_param)
        generations = [
            generation_for(
                model, item, request, usage.caller, int(min(room, allowed)), reservation.terms
            )
            for item, room in zip(inputs, rooms, strict=True)
        ]
        longest = request.n * sum(generation.sampling.max_tokens for generation in generations)
        is_bounded = bool(request.token_ceiling)
        await reservation.reserve_tokens(prompt, longest, stated is not None, is_bounded)

        run, choices = self._stream if request.stream else self._collect, []
        for item, generation in zip(inputs, generations, strict=True):
            write_reply = partial(
                self._backend.write_reply,
                model.deployment,
                stream=request.stream,
                affinity=item.affinity,
            )
            ask = partial(time_reply, write_reply, usage)
            for index in range(request.n):
                limited = apply_limits(follow_holds(ask, reservation), request, model.prompter)
                choice = sampling.derive_choice(generation, index)
                write = partial(run, model, limited, choice, reservation, usage)
                choices.append((write, item.prompt.parser(generation.sampling.stop)))
        return Reply(model, choices, inputs, usage.tier)

    async def _stream(
        self,
        model: Model,
        ask: Ask,
        generation: Generation,
        reservation: Reservation,
        usage: UsageRecord,
        sink: Sink,
    ) -> None:
        """Gives the sink a choice's deltas. If its replica is lost, another goes on from there.

        A sink never waits, so the slot is freed when the model is done, whatever a client reads."""
        last, chunks, tags = usage.arrived, 0, {"model": model.name}

        def take(delta: Delta) -> None:
            nonlocal last, chunks
            now = time.monotonic()
            usage.completion_tokens += len(delta.token_ids)
            if generation.tier == "flex":
                pass  # It waits on purpose, so its times would set off the latency alerts.
            elif not chunks:
                usage.first_token_s = usage.first_token_s or now - last
                self._metrics.first_token.observe(now - last, tags)
            elif chunks % GAP_SAMPLING == 1 and delta.token_ids:
                self._metrics.token_gap.observe((now - last) / len(delta.token_ids), tags)
            last, chunks = now, chunks + 1
            sink(delta)

        async with reservation.hold_slot():
            await self._failover(model.name).resume(ask, generation, take, model.engine.resumes)

    async def _collect(
        self,
        model: Model,
        ask: Ask,
        generation: Generation,
        reservation: Reservation,
        usage: UsageRecord,
        sink: Sink,
    ) -> None:
        """Gives the sink a choice once it is whole. If its replica is lost, it starts again.

        One that is handed over has already run for a long time, so it goes on from where it was.
        Tokens count as they arrive, so a client that gives up is charged for them."""
        held = HeldChoice()

        def take(delta: Delta) -> None:
            usage.completion_tokens += len(delta.token_ids)
            held.add(delta)

        recorder = ProgressRecorder(generation, take)
        # On vLLM, a reply with a seed would go on with other random numbers.
        is_seeded = generation.sampling.seed is not None
        can_go_on = model.engine.resumes and not (generation.prompt or is_seeded)

        async def collect() -> None:
            nonlocal recorder, held
            try:
                await ask(recorder.remainder, recorder)
            except ReplicaLost as loss:
                if not (can_go_on and isinstance(loss, HandedOver)):
                    # Tokens that a lost replica wrote are not charged.
                    usage.completion_tokens -= held.tokens
                    held = HeldChoice()
                    recorder = ProgressRecorder(generation, take)
                raise

        async with reservation.hold_slot():
            await self._failover(model.name).retry(collect)
        await held.replay(sink)

    async def pool(
        self,
        model: PoolingModel,
        inputs: Sequence[PoolingInput],
        reservation: Reservation,
        usage: UsageRecord,
    ) -> Vectors:
        """Gives the model's raw output for each input."""
        tokens = sum(item.tokens for item in inputs)
        reservation.limit_reply(tokens, 0, None, "")
        await reservation.reserve_tokens(tokens)
        vectors = np.empty((len(inputs), model.width), np.float32)
        calls = list(_split_into_calls(inputs))
        waiting, request_id = iter(calls), usage.caller.request_id

        async def make_calls() -> None:
            for rows in waiting:
                batch = [inputs[row] for row in rows]
                pool = partial(self._backend.pool, model.name, batch, request_id)
                call = partial(time_pooling, pool, usage)
                async with reservation.hold_slot():
                    vectors[rows] = await self._failover(model.name).retry(call)

        await run_together([make_calls() for _ in calls[:CALLS_AT_ONCE]])
        if not np.isfinite(vectors).all():
            problem = "overflowed; serve it with a wider engine_args.dtype."
            raise ApiError(problem).about(model.name)
        return vectors


def _split_into_calls(inputs: Sequence[PoolingInput]) -> Iterator[list[int]]:
    """Yields the rows of each call. Inputs of like length go together, so that little is padded."""
    rows: list[int] = []
    tokens = 0
    for row in sorted(range(len(inputs)), key=lambda row: inputs[row].tokens):
        if rows and (len(rows) == CALL_INPUTS or tokens + inputs[row].tokens > CALL_TOKENS):
            yield rows
            rows, tokens = [], 0
        rows.append(row)
        tokens += inputs[row].tokens
    yield rows
