"""One team's open requests, and its tokens of the last minute."""

import math
from collections import Counter, deque

from beamsplit.admission.messages import RateLimitStatus, Totals

WINDOW_S = 60.0
# Tokens are counted in steps this long, and expire with their step.
STEP_S = 0.25


class Quota:
    """The window slides, since a token bucket would allow twice the limit in its first minute."""

    def __init__(self) -> None:
        self.requests = Counter[str]()
        """By tier."""
        self.reserved = 0
        self._steps: deque[tuple[float, int]] = deque()
        """When each step expires, and its tokens."""
        self._used = 0
        self._debt = 0
        """What replies used beyond the limit. It is charged as earlier tokens expire."""

    def spend(self, tokens: int, limit: int | None, now: float) -> None:
        """Charges tokens or, if the number is negative, gives back the latest ones."""
        if limit:
            self._slide(limit, now)
            self._debt += tokens
            while self._debt < 0 and self._steps:
                _, step = self._steps.pop()
                self._used, self._debt = self._used - step, self._debt + step
            self._debt = max(self._debt, 0)
            self._pay(limit, now)

    def check(self, totals: Totals, now: float) -> RateLimitStatus:
        """Checks a reservation, whose own request and tokens must not have been counted yet."""
        terms, retry_s = totals.terms, None
        requests_left = (terms.max_concurrent or 0) - self.requests[terms.tier]
        if totals.check == "max_concurrent" and requests_left < 1:
            retry_s = 1.0
        tokens_left, reset_s = 0, 0.0
        if limit := terms.tokens_per_minute:
            self._slide(limit, now)
            tokens_left = limit - self._used - self._debt - self.reserved
            needed = min(totals.reserved + terms.spared_tokens, max(limit, totals.reserved))
            if totals.check == "tokens_per_minute" and tokens_left < needed:
                retry_s = self._time_to_regain(needed - tokens_left, limit, now)
            elif retry_s is None:
                tokens_left -= totals.reserved
            reset_s = self._time_to_regain(limit - tokens_left, limit, now)
        requests_left -= retry_s is None
        return RateLimitStatus(terms, max(requests_left, 0), max(tokens_left, 0), reset_s, retry_s)

    def _slide(self, limit: int, now: float) -> None:
        while self._steps and self._steps[0][0] <= now:
            expired, tokens = self._steps.popleft()
            self._used -= tokens
            self._pay(limit, expired)
        self._pay(limit, now)

    def _pay(self, limit: int, when: float) -> None:
        if (tokens := min(self._debt, limit - self._used)) <= 0:
            return
        self._debt, self._used = self._debt - tokens, self._used + tokens
        expires = math.ceil(when / STEP_S) * STEP_S + WINDOW_S
        if self._steps and self._steps[-1][0] == expires:
            tokens += self._steps.pop()[1]
        self._steps.append((expires, tokens))

    def _time_to_regain(self, tokens: int, limit: int, now: float) -> float:
        """Assumes that every token that is reserved will be used."""
        if tokens <= 0:
            return 0
        minutes, rest = divmod(tokens - 1, max(limit, self._used))
        for expires, step in self._steps:
            if (rest := rest - step) < 0:
                return minutes * WINDOW_S + expires - now
        return (minutes + 1) * WINDOW_S
