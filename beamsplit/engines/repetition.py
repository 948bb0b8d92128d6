"""Notices when a reply has fallen into a loop."""

from collections import deque

from beamsplit.generation import Repetition


class RepetitionFinder:
    def __init__(self, rule: Repetition) -> None:
        self._repeats = rule.count - 1
        self._recent: deque[int] = deque(maxlen=rule.longest)
        # For each length of pattern, how many tokens in a row have equalled the one that far back.
        self._matched = dict.fromkeys(range(rule.shortest, rule.longest + 1), 0)

    def feed(self, token_id: int) -> bool:
        """Whether this token completes the last of the repeats."""
        recent, matched = self._recent, self._matched
        for length, count in matched.items():
            is_same = length <= len(recent) and recent[-length] == token_id
            matched[length] = count + 1 if is_same else 0
        recent.append(token_id)
        return any(count >= length * self._repeats for length, count in matched.items())
