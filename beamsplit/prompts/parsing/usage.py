"""Counts the tokens of a reply that were spent on reasoning."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Sequence

import regex

# The closing marker may have begun this many tokens before the chunk that completes it.
MARKER_TOKENS = 64


class ReasoningCounter:
    """Counts up to the end of the closing marker. It decodes only the chunk that holds that end."""

    def __init__(self, decode: Callable[[Iterable[int]], str], end: regex.Pattern[str]) -> None:
        self._decode, self._end = decode, end
        self._recent: list[int] = []
        self.count = 0

    def add(self, token_ids: Sequence[int], is_last: bool) -> None:
        def has_ended(count: int) -> bool:
            return bool(self._end.search(self._decode([*self._recent, *token_ids[:count]])))

        if is_last:
            self.count += bisect_left(range(len(token_ids)), True, key=has_ended)
        else:
            self.count += len(token_ids)
            self._recent = [*self._recent, *token_ids][-MARKER_TOKENS:]
