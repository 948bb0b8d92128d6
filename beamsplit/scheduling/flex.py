"""Runs flex replies in the slots, the KV cache and the prefill time that other work leaves."""

import bisect
import math

from beamsplit.engines.protocol import CacheSize
from beamsplit.generation import Blocks
from beamsplit.scheduling.estimates import PrefillRate
from beamsplit.scheduling.prefixes import BLOCK_TOKENS, PrefixIndex
from beamsplit.scheduling.turns import Footprint, ScheduledTurn
from beamsplit.scheduling.working_set import WorkingSet

# For this long after other work, more is expected, and flex keeps clear of it in these ways.
WARY_S = 60.0
# It leaves this share of the slots free, so that most requests pause nothing. When it is not wary
# it queues as many in the engine instead, so that no slot waits for a refill.
SPARE_SLOTS = 1 / 32
# It starts replies up to the first share of the cache, and is paused above the second.
START_FILL = 0.9
PAUSE_FILL = 0.96
# An engine rounds each reply up to whole pages, and the reply grows between two plans.
ROUNDING_TOKENS = 64
# It has only this much prefill outstanding, since an engine's step cannot be interrupted. A longer
# prompt is read into the prefix cache a piece at a time.
PIECE_S = 0.06
SMALLEST_PIECE = 2 * BLOCK_TOKENS
# A piece would share a step with another request's prefill. It does so at most this often.
SHARED_STEP_GAP_S = 0.25

# Once flex has waited this long with nothing running, its oldest reply gets a time slice. The
# slice is used up by writing tokens, and by ending replies, but not by prefill.
STARVED_S = 10.0
SLICE_S = 5.0
ENDING_S = 1.0


class FlexTier:
    """Replies start oldest first, and are paused newest first."""

    def __init__(self, slots: int, cache: CacheSize, rate: PrefillRate, others: WorkingSet) -> None:
        self.running: list[ScheduledTurn] = []
        self.waiting: list[ScheduledTurn] = []
        self.pauses = 0
        self._slots, self._rate, self._others = slots, rate, others
        self._cache_tokens = cache.running_tokens or math.inf
        self._blocks = Footprint()
        self._cached = PrefixIndex(cache.running_tokens // BLOCK_TOKENS // 3)
        self._wary_until = self._started = -math.inf
        self._starved_s = self._slice_s = self._planned = 0.0

    def note_other_work(self, blocks: Blocks, now: float) -> None:
        self._wary_until = now + WARY_S
        if self.waiting:
            self._cached.add(blocks)

    def arrive(self, turn: ScheduledTurn, now: float) -> None:
        if not (self.running or self.waiting):
            self._planned = now
        bisect.insort(self.waiting, turn, key=_get_arrival)

    def leave(self, turn: ScheduledTurn) -> None:
        if turn in self.running:
            self._stop(turn)
            self._slice_s -= ENDING_S
        elif turn in self.waiting:
            self.waiting.remove(turn)

    def finish_piece(self, turn: ScheduledTurn) -> None:
        """Puts the turn back in line, for its next piece or its reply."""
        self._stop(turn)
        turn.read, turn.is_running = turn.piece_end or 0, False
        bisect.insort(self.waiting, turn, key=_get_arrival)

    def plan(self, now: float) -> None:
        """Pauses and starts turns. A paused turn has left, and its remainder must arrive anew."""
        entitled, reserved = self._count_entitled(now), self._others.count_reserved(now)
        slots, spare = self._slots - len(self._others.running), int(SPARE_SLOTS * self._slots)
        if now >= self._wary_until and not self._others.running:
            self._fill(entitled, slots + spare, self._cache_tokens, reserved, math.inf, now)
            return
        reserved += ROUNDING_TOKENS * (len(self.running) + len(self._others.running))
        piece = max(SMALLEST_PIECE, PIECE_S * self._rate.tokens_per_s)
        self._give_way(entitled, slots, PAUSE_FILL * self._cache_tokens - reserved, piece)
        is_reading = any(turn.unread for turn in self._others.running)
        is_behind = self._others.held or (is_reading and now < self._started + SHARED_STEP_GAP_S)
        slots = 0 if is_behind else slots - spare
        self._fill(entitled, slots, START_FILL * self._cache_tokens, reserved, piece, now)

    def _give_way(self, entitled: int, slots: int, tokens: float, piece: float) -> None:
        # Prefill that began while the replica was quiet may be far more than a piece.
        unread = 0
        for turn in self.running[entitled:]:
            is_excess = unread + turn.unread > 2 * piece and (unread or turn.can_split)
            if turn.unread and is_excess and turn.can_pause:
                self._pause(turn)
            else:
                unread += turn.unread
        excess = self._count_tokens() - tokens
        for turn in reversed(self.running[entitled:]):
            # A reply that needs the whole cache may have it, while nothing else does.
            is_alone = len(self.running) == 1 and not self._others.running
            if is_alone or (len(self.running) <= slots and excess <= 0):
                break
            if turn.can_pause:
                excess -= turn.tokens - self._blocks.count_shared(turn.blocks, turn.blocks)
                self._pause(turn)

    def _fill(
        self, entitled: int, slots: int, tokens: float, reserved: int, piece: float, now: float
    ) -> None:
        if not self.waiting or len(self.running) >= max(slots, entitled):
            return
        used = reserved + self._count_tokens()
        unread = sum(turn.unread for turn in (*self.running, *self._others.running))
        while self.waiting:
            turn = self.waiting[0]
            shared = self._blocks.count_shared(turn.blocks)
            cached = max(shared, turn.read, self._cached.count_cached_tokens(turn.blocks))
            end = turn.context
            if turn.can_split and end - cached > piece:
                end = cached + int(piece) // BLOCK_TOKENS * BLOCK_TOKENS
            needed = max(end - cached, 1)
            has_cache = not used or used + turn.context - shared <= tokens
            has_prefill = not unread or unread + needed <= piece
            is_free = len(self.running) < slots and has_cache and has_prefill
            if not is_free and len(self.running) >= entitled:
                break
            used, unread = used + turn.context - shared, unread + needed
            turn.started = self._started = now
            turn.unread = needed
            turn.piece_end = end if end < turn.context else None
            bisect.insort(self.running, self.waiting.pop(0), key=_get_arrival)
            self._blocks.add(turn.blocks)
            turn.set_running(True)

    def _pause(self, turn: ScheduledTurn) -> None:
        self._stop(turn)
        self.pauses += 1
        turn.set_running(False)

    def _stop(self, turn: ScheduledTurn) -> None:
        self.running.remove(turn)
        self._blocks.remove(turn.blocks)
        if not turn.unread:
            end = turn.piece_end or turn.context
            self._cached.add([key for key, tokens in turn.blocks.items() if tokens <= end])
        if turn.piece_end is None:
            self._others.count_flex_tokens(turn.tokens - self._blocks.count_shared(turn.blocks))

    def _count_entitled(self, now: float) -> int:
        """Counts the replies that run whatever else needs their place: one, in a time slice."""
        elapsed, self._planned = now - self._planned, now
        if any(turn.written for turn in self.running):
            self._slice_s -= elapsed
        elif not self.running:
            self._starved_s += elapsed
            if self._starved_s >= STARVED_S:
                self._starved_s, self._slice_s = 0, SLICE_S
        return int(self._slice_s > 0)

    def _count_tokens(self) -> int:
        return self._blocks.tokens + sum(turn.tail for turn in self.running)


def _get_arrival(turn: ScheduledTurn) -> float:
    return turn.arrived
