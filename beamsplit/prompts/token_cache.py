"""Tokenises only the new part of a prompt, such as an agent's latest turn.

A tokenizer splits its text at added tokens, and encodes what lies between them separately. So a
prompt is cut at its control tokens, and each piece's ids are cached. A piece includes the control
token at each of its ends, since those decide what happens to the spaces next to them.
"""

import re
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from functools import cache

from blake3 import blake3
from cachetools import LRUCache
from tokenizers import AddedToken

from beamsplit.settings import MIB

CACHE_BYTES = 128 * MIB
ENTRY_BYTES, ID_BYTES = 300, 8
# A shorter prompt is tokenised in less time than it takes to cut and look up.
SHORTEST_CACHED = 1024


class TokenCache:
    """Caches the tokens of prompts' pieces.

    `encode` gives exactly what the wrapped function gives for the whole text. Thread-safe."""

    def __init__(
        self,
        encode: Callable[[str], list[int]],
        control: re.Pattern[str],
        added: Collection[AddedToken],
        max_bytes: int = CACHE_BYTES,
    ) -> None:
        self._encode = encode
        self._control = control
        self._added = {token.content: token for token in added}
        self._can_cut = cache(self._always_splits)
        self._pieces: LRUCache[bytes, tuple[int, ...]] = LRUCache(max_bytes, _measure_size)
        # Pieces share one object for each id, so a prompt's ids are copied and never made again.
        self._ids: dict[int, int] = {}
        self._lock = threading.Lock()

    def encode(self, text: str) -> list[int]:
        if len(text) < SHORTEST_CACHED:
            return self._encode(text)
        ids: list[int] = []
        for position, piece in enumerate(self._cut(text)):
            # Each piece after the first starts with the token that ended the one before.
            if position:
                ids.pop()
            ids += self._ids_of(piece)
        return ids

    def _cut(self, text: str) -> Iterator[str]:
        start = 0
        for match in self._control.finditer(text):
            if self._can_cut(match[0]):
                yield text[start : match.end()]
                start = match.start()
        yield text[start:]

    def _ids_of(self, piece: str) -> tuple[int, ...]:
        key = blake3(piece.encode(errors="surrogatepass")).digest()
        with self._lock:
            ids = self._pieces.get(key)
        if ids is None:
            encoded = self._encode(piece)
            ids = tuple(map(self._ids.setdefault, encoded, encoded))
            if _measure_size(ids) <= self._pieces.maxsize:
                with self._lock:
                    self._pieces[key] = ids
        return ids

    def _always_splits(self, control: str) -> bool:
        """Whether the tokenizer reads this text as this token, whatever stands around it."""
        token, others = self._added[control], self._added.keys() - {control}
        starts = tuple(control[:end] for end in range(1, len(control)))
        overlaps = any(control in other or other.endswith(starts) for other in others)
        return not (token.normalized or token.single_word or overlaps)


def _measure_size(ids: Sequence[int]) -> int:
    return ENTRY_BYTES + ID_BYTES * len(ids)
