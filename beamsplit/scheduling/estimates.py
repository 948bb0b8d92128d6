"""What a replica learns from its traffic: its prefill rate, and how soon conversations return."""

from collections import deque

from beamsplit.scheduling.turns import ScheduledTurn

# A shorter prefill takes about one step whatever its length, and so says nothing of the rate.
TIMED_TOKENS = 256
# The rate is that of about this many of the latest tokens.
REMEMBERED_TOKENS = 100_000
REMEMBERED_TURNS = 1024
REFRESH_S = 0.25
# The longest gap seen so far is probably not the longest there is.
MARGIN = 1.1


class PrefillRate:
    def __init__(self) -> None:
        self._tokens, self._seconds = 1000.0, 0.1
        self._last_ended = 0.0

    @property
    def tokens_per_s(self) -> float:
        return self._tokens / self._seconds

    def record(self, tokens: int, started: float, now: float) -> None:
        """Prompts are read in turn, so this one's time began when the last one's ended."""
        if tokens >= TIMED_TOKENS:
            kept = REMEMBERED_TOKENS / (REMEMBERED_TOKENS + tokens)
            self._tokens = kept * self._tokens + tokens
            self._seconds = kept * self._seconds + now - max(started, self._last_ended)
            self._last_ended = now


class Patience:
    """Decides how long to keep a conversation's place in the cache after a turn.

    No client says that a conversation has ended. So this looks at recent turns, and picks the wait
    that would have saved the most: the prefills that it avoids, less the time that places stand
    idle. If conversations never return, or return slowly, that wait is 0."""

    def __init__(self) -> None:
        self._turns: deque[ScheduledTurn] = deque(maxlen=REMEMBERED_TURNS)
        self._wait_s = self._stale_at = 0.0

    def record(self, turn: ScheduledTurn) -> None:
        self._turns.append(turn)

    def choose_wait_s(self, miss_s: float, now: float) -> float:
        """`miss_s` is the idle time that costs as much as reading the conversation again."""
        if now < self._stale_at:
            return self._wait_s
        waits = sorted(
            (now - (turn.ended or 0), False) if turn.gap_s is None else (turn.gap_s, True)
            for turn in self._turns
        )
        best = saved = self._wait_s = 0.0
        for position, (wait_s, has_returned) in enumerate(waits, 1):
            saved += miss_s * has_returned - wait_s
            if has_returned and (gain := saved - wait_s * (len(waits) - position)) > best:
                best, self._wait_s = gain, MARGIN * wait_s
        self._stale_at = now + REFRESH_S
        return self._wait_s
