"""Counts the tokens of a reply that were spent on reasoning."""

from bisect import bisect_left
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import regex

# The closing marker may have begun this many tokens before the chunk that completes it.
MARKER_TOKENS = 64


class ReasoningCounter:
    """Counts up to the end of the closing marker. It decodes only the chunk that holds that end."""

    def __init__(self, decode: Callable[[Iterable[int]], str], end: regex.Pattern[str]) -> None:
        self._decode, self._end = decode, end
        self._recent: deque[int] = deque(maxlen=MARKER_TOKENS)
        self.count = 0

    def add(self, token_ids: Sequence[int], is_last: bool) -> None:
        if is_last:
            has_ended = partial(self._has_ended, token_ids)
            self.count += bisect_left(range(len(token_ids)), True, key=has_ended)
        else:
            self.count += len(token_ids)
            self._recent += token_ids

    def _has_ended(self, token_ids: Sequence[int], count: int) -> bool:
        return bool(self._end.search(self._decode([*self._recent, *token_ids[:count]])))
