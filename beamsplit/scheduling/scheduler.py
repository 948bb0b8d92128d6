"""Stands in front of a replica's engine, and holds, pauses and continues replies."""

import asyncio
import itertools
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from beamsplit.engines.protocol import CacheSize
from beamsplit.errors import Overloaded
from beamsplit.generation import Ask, Delta, Generation, Progress, ProgressRecorder, Sampling, Sink
from beamsplit.scheduling.estimates import PrefillRate
from beamsplit.scheduling.flex import FlexTier
from beamsplit.scheduling.prefixes import split_into_blocks
from beamsplit.scheduling.turns import ScheduledTurn
from beamsplit.scheduling.working_set import FILL, WorkingSet
from beamsplit.settings import ModelSettings

PLAN_S = 0.1
# How often a reply that waits tells its ingress so. The ingress may then move it.
NOTICE_S = 2.0
HELD, RELEASED = Delta(is_held=True), Delta(is_held=False)


class Vacancy(NamedTuple):
    """What a replica could start at once, as it tells the routers. Either may be negative."""

    tokens: float
    """Of a new conversation."""
    flex_slots: float


class ReplicaScheduler:
    def __init__(self, model: ModelSettings, slots: int, cache: CacheSize, most_held: int) -> None:
        self._model, self._slots, self._cache, self._most_held = model, slots, cache, most_held
        self._rate = PrefillRate()
        # A deadline is noticed only at the next plan, which a busy loop may delay.
        self._working_set = WorkingSet(cache, max(model.max_hold_s - 2 * PLAN_S, 0), self._rate)
        self._flex = FlexTier(slots, cache, self._rate, self._working_set)
        self._timer: asyncio.TimerHandle | None = None
        self._flex_calls = 0
        self._flex_arrivals = itertools.count()
        self._tokens = Counter[str]()

    async def write_reply(self, ask: Ask, generation: Generation, sink: Sink) -> None:
        if generation.tier == "flex":
            await self._write_flex(ask, generation, sink)
            return
        now, working_set = _read_clock(), self._working_set
        turn = self._make_turn(generation, now - generation.held_s)
        self._flex.note_other_work(turn.blocks, now)
        # A reply that another replica began is already late.
        working_set.arrive(turn, now, may_hold=not generation.progress.token_ids)
        try:
            if not turn.is_running and self.held > self._most_held and not generation.held_s:
                problem = f"is at capacity, and its queue of {self._most_held:,} is full."
                raise Overloaded(problem, code="overloaded").about(self._model.name)
            self._plan()
            if not turn.is_running:
                sink(HELD)
                await _wait_to_run(turn, sink)
                sink(RELEASED)
            await ask(generation, self._follow(turn, sink))
        finally:
            working_set.leave(turn, now := _read_clock())
            self._flex.note_other_work({}, now)
            self._plan()

    @property
    def held(self) -> int:
        return len(self._working_set.held)

    @property
    def cache_demand(self) -> float:
        """The share of the cache that its conversations want, with the idle and the held."""
        kept = self._cache.kept_tokens
        return kept and FILL - self._working_set.measure_room(_read_clock()) / kept

    @property
    def paused(self) -> int:
        """The flex replies that wait, whether or not they have begun."""
        return len(self._flex.waiting)

    def count_slotless(self) -> int:
        """Counts the open calls that leave their slot free for other work."""
        return self.held + self._flex_calls

    def measure_vacancy(self) -> Vacancy:
        tokens = self._working_set.measure_room(_read_clock())
        free = self._slots - len(self._working_set.running) - len(self._flex.running)
        return Vacancy(tokens, -self.paused if self.paused or self.held else free)

    def take_counts(self) -> tuple[int, Counter[str]]:
        """Gives the pauses, and the prompt tokens by cache hit or miss, since the last call."""
        counts = self._flex.pauses, self._tokens
        self._flex.pauses, self._tokens = 0, Counter()
        return counts

    async def _write_flex(self, ask: Ask, generation: Generation, sink: Sink) -> None:
        reply, arrived = ProgressRecorder(generation, sink), next(self._flex_arrivals)
        self._flex_calls += 1
        try:
            while not await self._try_flex(ask, reply, arrived) and not reply.is_finished:
                pass
        finally:
            self._flex_calls -= 1

    async def _try_flex(self, ask: Ask, reply: ProgressRecorder, arrived: float) -> bool:
        """Runs the rest of a flex reply. Returns False if it is paused."""
        generation = reply.remainder
        turn = self._make_turn(generation, arrived)
        turn.can_pause = self._model.spec.resumes and not generation.prompt
        is_plain = not (generation.media or generation.scores_prompt)
        turn.can_split = turn.can_pause and is_plain and bool(self._cache.kept_tokens)
        self._flex.arrive(turn, _read_clock())
        try:
            with suppress(_Paused):
                while True:
                    self._plan()
                    if await _wait_to_run(turn, reply):
                        reply(RELEASED)
                    if turn.piece_end is None:
                        await _run_until_paused(turn, ask, generation, self._follow(turn, reply))
                        return True
                    piece = _cut_piece(generation, turn.piece_end)
                    await _run_until_paused(turn, ask, piece, partial(self._note_start, turn))
                    self._flex.finish_piece(turn)
            return False
        finally:
            self._flex.leave(turn)
            asyncio.get_running_loop().call_soon(self._plan)

    def _make_turn(self, generation: Generation, arrived: float) -> ScheduledTurn:
        blocks = split_into_blocks(generation) if self._cache.running_tokens else {}
        context = generation.prompt_tokens + len(generation.progress.token_ids)
        return ScheduledTurn(blocks, context, arrived, generation.team, generation.priority)

    def _follow(self, turn: ScheduledTurn, sink: Sink) -> Sink:
        def follow(delta: Delta) -> None:
            if turn.unread:
                self._note_start(turn, delta)
                if turn.first_cached != delta.cached_tokens:
                    # What its own pieces put in the cache is no hit.
                    delta = replace(delta, cached_tokens=turn.first_cached or 0)
            turn.written += len(delta.token_ids)
            sink(delta)

        return follow

    def _note_start(self, turn: ScheduledTurn, delta: Delta) -> None:
        if not turn.unread:
            return
        missed = (turn.piece_end or turn.context) - delta.cached_tokens
        self._rate.record(missed, turn.started, _read_clock())
        if turn.first_cached is None:
            turn.first_cached = delta.cached_tokens
            self._tokens["hit"] += delta.cached_tokens
            self._tokens["miss"] += turn.context - delta.cached_tokens
        turn.unread = 0
        if turn.piece_end is None and (self._flex.waiting or self._working_set.held):
            self._plan_in(0)

    def _plan(self) -> None:
        working_set, flex = self._working_set, self._flex
        if working_set.held:
            working_set.release(_read_clock())
        if flex.running or flex.waiting:
            flex.plan(_read_clock())
        if not self._timer and (working_set.held or flex.running or flex.waiting):
            self._plan_in(PLAN_S)

    def _plan_in(self, delay_s: float) -> None:
        def plan() -> None:
            self._timer = None
            self._plan()

        if self._timer:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(delay_s, plan)


class _Paused(Exception):
    pass


async def _wait_to_run(turn: ScheduledTurn, sink: Sink) -> bool:
    """Returns whether the wait was long enough to send a notice."""
    if turn.is_running:
        return False
    started, has_told = asyncio.Event(), False
    turn.on_change = started.set
    try:
        while not started.is_set():
            try:
                async with asyncio.timeout(NOTICE_S):
                    await started.wait()
            except TimeoutError:
                has_told = True
                sink(HELD)
    finally:
        turn.on_change = None
    return has_told


async def _run_until_paused(
    turn: ScheduledTurn, ask: Ask, generation: Generation, sink: Sink
) -> None:
    if not turn.is_running:
        raise _Paused
    try:
        async with asyncio.timeout(None) as pause:
            turn.on_change = partial(pause.reschedule, 0)
            await ask(generation, sink)
    except TimeoutError:
        if not pause.expired():
            raise
    finally:
        turn.on_change = None
    if not turn.is_running:
        raise _Paused


def _cut_piece(generation: Generation, end: int) -> Generation:
    """Makes a generation that only reads the start of another's context into the prefix cache."""
    return replace(
        generation,
        token_ids=tuple(generation.context_ids[:end]),
        sampling=Sampling(1, temperature=0, cache_salt=generation.sampling.cache_salt),
        grammar=None,
        preamble=None,
        progress=Progress(),
    )


def _read_clock() -> float:
    return asyncio.get_running_loop().time()
