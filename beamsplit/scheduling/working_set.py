"""Holds some conversations between turns, so that the others stay in the KV cache.

An engine evicts whatever has been idle longest. When conversations outgrow its cache, each is
therefore evicted just before its next turn, and every turn reads its whole prompt again.

This follows the engine's evictions. A conversation that is still cached always runs. Any other
waits until it can take the place of conversations that are no longer expected back.
"""

import math
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from itertools import islice

from beamsplit.engines.protocol import CacheSize
from beamsplit.scheduling.estimates import Patience, PrefillRate
from beamsplit.scheduling.turns import Footprint, ScheduledTurn

# The share of the cache that is planned. The rest covers the engine's rounding, and new tokens.
FILL = 0.97
# Held turns leave the resident conversations space to grow by this share.
GROWTH = 0.03
# A turn is short if it has at most this share of the cache, or this many tokens, to itself.
SHORT_SHARE = 1 / 64
SHORT_TOKENS = 4096
# Reading a conversation again costs as much as leaving its place idle for this share of the time
# that the whole cache takes to prefill.
MISS_SHARE = 0.6
# To keep an idle conversation, everything that ended after it must be kept too. Each token of
# that which is not expected back cancels this much of a token that is.
WASTE = 0.25
# Turns that near their deadline start early, so that their prefills take at most this share of
# the time. Otherwise turns that came together would evict each other together.
DUE_PREFILL_SHARE = 0.5
# No held turn starts while this much prefill is queued, so a short request waits behind little.
BACKLOG_S = 0.25
REMEMBERED_CONVERSATIONS = 8192


class WorkingSet:
    def __init__(self, cache: CacheSize, max_hold_s: float, rate: PrefillRate) -> None:
        self.running: dict[ScheduledTurn, None] = {}
        self.held: dict[ScheduledTurn, None] = {}
        self._cache, self._max_hold_s, self._rate = cache, max_hold_s, rate
        self._idle: dict[ScheduledTurn, None] = {}
        """The last turn of each conversation that is still cached, in the order of eviction."""
        self._blocks = Footprint()
        """Of the running and the idle."""
        self._idle_tails = 0
        """The idle turns' tokens after their last block."""
        self._passed = self._passed_in_flex = 0
        """Tokens that entered the cache and are not tracked. They push idle turns out."""
        self._last_turns: OrderedDict[int, ScheduledTurn] = OrderedDict()
        """By the keys of their prompts' last blocks."""
        self._patience = {is_first: Patience() for is_first in (False, True)}

    def arrive(self, turn: ScheduledTurn, now: float, may_hold: bool = True) -> None:
        """Starts the turn, or holds it."""
        self._find_previous(turn, now)
        ignored = turn.previous.blocks if turn.previous in self._idle else None
        turn.own = turn.context - self._blocks.count_shared(turn.blocks, ignored)
        if (
            not (may_hold and self._max_hold_s and self._cache.kept_tokens)
            or ignored is not None
            or turn.own <= self._short_tokens
            or (not self.held and self._make_room(turn.own, now))
        ):
            self._start(turn, now)
        else:
            self.held[turn] = None

    def leave(self, turn: ScheduledTurn, now: float) -> None:
        if turn in self.held:
            del self.held[turn]
            return
        del self.running[turn]
        turn.own = turn.tokens - self._blocks.count_shared(turn.blocks, turn.blocks)
        if turn.own <= self._short_tokens or not self._cache.kept_tokens:
            self._blocks.remove(turn.blocks)
            self._passed += turn.own
        else:
            self._remember(turn, now)
        self._evict()

    def count_flex_tokens(self, tokens: int) -> None:
        self._passed_in_flex += tokens

    def release(self, now: float) -> None:
        while self.held and (turn := self._choose_next(now)):
            del self.held[turn]
            self._start(turn, now)

    def measure_room(self, now: float) -> float:
        """Gives the tokens that a new conversation could take at once. It may be negative."""
        if not self._cache.kept_tokens:
            return math.inf
        wanted = sum(turn.own for turn in self.held) + self._count_growth()
        return self._limit - self._count_needed(self._list_expected(now)) - wanted

    def count_reserved(self, now: float) -> int:
        """Counts the tokens of the cache that flex work must leave alone."""
        # An engine that offloads keeps its idle conversations in RAM.
        is_offloaded = self._cache.kept_tokens > self._cache.running_tokens
        expected = [] if is_offloaded else self._list_expected(now)
        flex = self._passed_in_flex - expected[0].passed_before[1] if expected else 0
        return self._count_needed(expected) + flex

    @property
    def _limit(self) -> float:
        return FILL * self._cache.kept_tokens

    @property
    def _short_tokens(self) -> float:
        return min(SHORT_TOKENS, SHORT_SHARE * self._cache.kept_tokens)

    def _find_previous(self, turn: ScheduledTurn, now: float) -> None:
        key = next(filter(self._last_turns.__contains__, reversed(turn.blocks)), None)
        if key is not None:
            turn.previous, turn.is_first = (previous := self._last_turns[key]), False
            if previous.gap_s is None:
                previous.gap_s = now - (previous.ended or 0)

    def _start(self, turn: ScheduledTurn, now: float) -> None:
        turn.started = now
        turn.unread = max(turn.context - self._blocks.count_shared(turn.blocks), 1)
        self._blocks.add(turn.blocks)
        self.running[turn] = None
        if turn.previous and turn.previous in self._idle:
            self._forget(turn.previous)
        turn.previous = None
        turn.set_running(True)
        self._evict()

    def _remember(self, turn: ScheduledTurn, now: float) -> None:
        turn.ended, turn.passed_before = now, (self._passed, self._passed_in_flex)
        self._idle[turn] = None
        self._idle_tails += turn.tail
        self._patience[turn.is_first].record(turn)
        # A template may write the end of a prompt differently once it is history.
        for key in islice(reversed(turn.blocks), 2):
            self._last_turns[key] = turn
            self._last_turns.move_to_end(key)
        while len(self._last_turns) > 2 * REMEMBERED_CONVERSATIONS:
            self._last_turns.popitem(last=False)

    def _forget(self, turn: ScheduledTurn) -> None:
        del self._idle[turn]
        self._idle_tails -= turn.tail
        self._blocks.remove(turn.blocks)
        turn.blocks = {}

    def _evict(self) -> None:
        """Forgets the idle turns that the engine will have evicted."""
        if self._idle:
            running = sum(turn.tail for turn in self.running)
            while (oldest := next(iter(self._idle), None)) and self._limit < (
                self._blocks.tokens
                + self._idle_tails
                + running
                + self._passed
                - oldest.passed_before[0]
            ):
                self._forget(oldest)

    def _make_room(self, tokens: float, now: float) -> bool:
        """Whether so many tokens fit without evicting a conversation that is expected back."""
        if self._count_needed(list(self._idle)) + tokens <= self._limit:
            return True
        expected = self._list_expected(now)
        return not (expected or self.running) or (
            self._count_needed(expected) + tokens <= self._limit
        )

    def _count_needed(self, kept: list[ScheduledTurn]) -> int:
        """Counts the cache that the running turns need, with the latest idle turns in `kept`."""
        used = self._blocks.tokens + self._idle_tails + sum(turn.tail for turn in self.running)
        spare = islice(self._idle, len(self._idle) - len(kept))
        passed = self._passed - kept[0].passed_before[0] if kept else 0
        return used + passed - sum(turn.own for turn in spare)

    def _list_expected(self, now: float) -> list[ScheduledTurn]:
        """Lists the idle turns from the oldest that is worth keeping."""
        idle, count = list(self._idle), 0
        best = worth = 0.0
        for position, (turn, is_expected) in enumerate(self._judge_idle(now), 1):
            worth += turn.own if is_expected else -WASTE * turn.own
            if (gain := worth - WASTE * (self._passed - turn.passed_before[0])) > best:
                best, count = gain, position
        return idle[len(idle) - count :]

    def _judge_idle(self, now: float) -> Iterator[tuple[ScheduledTurn, bool]]:
        """Yields each idle turn, newest first, with whether its conversation is expected back."""
        miss_s = MISS_SHARE * self._cache.kept_tokens / self._rate.tokens_per_s
        waits = {first: each.choose_wait_s(miss_s, now) for first, each in self._patience.items()}
        for turn in reversed(self._idle):
            yield turn, now - (turn.ended or 0) < waits[turn.is_first]

    def _count_growth(self) -> float:
        turns = (*self.running, *self._idle)
        return GROWTH * sum(turn.own for turn in turns if not turn.is_first)

    def _choose_next(self, now: float) -> ScheduledTurn | None:
        """Gives a held turn that should start now: one that is late, owed a place, due, or fits."""
        oldest = min(self.held, key=lambda turn: turn.arrived)
        if now >= oldest.arrived + self._max_hold_s:
            return oldest
        turn, is_owed = self._choose_fairly(now)
        if is_owed:
            return turn
        unread = [each.unread for each in self.running]
        backlog = BACKLOG_S * self._rate.tokens_per_s
        if sum(unread) <= backlog and self._is_any_due(now):
            return oldest
        if sum(unread) - max(unread, default=0) > backlog:
            return None
        need = turn.context - self._blocks.count_shared(turn.blocks) + self._count_growth()
        return turn if self._make_room(need, now) else None

    def _is_any_due(self, now: float) -> bool:
        start, pace = now, DUE_PREFILL_SHARE * self._rate.tokens_per_s
        for turn in sorted(self.held, key=lambda turn: turn.arrived):
            start += turn.own / pace
            # In an overload, starting ever earlier would end in holding nothing.
            if min(start, now + self._max_hold_s / 2) >= turn.arrived + self._max_hold_s:
                return True
        return False

    def _choose_fairly(self, now: float) -> tuple[ScheduledTurn, bool]:
        """Gives the oldest turn of the team that has the least of the cache for its priority.

        It also says whether the turn is owed a place: whether its team would still be behind
        another that had lost one."""
        places = defaultdict[str, list[float]](list)
        expected = (turn for turn, is_expected in self._judge_idle(now) if is_expected)
        for turn in (*self.running, *expected):
            places[turn.team].append(turn.own / turn.priority)
        shares = defaultdict(float, {team: sum(sizes) for team, sizes in places.items()})
        turn = min(self.held, key=lambda turn: (shares[turn.team], turn.arrived))
        richest = max((sum(sizes) - max(sizes) for sizes in places.values()), default=0)
        return turn, shares[turn.team] + turn.own / turn.priority < richest
