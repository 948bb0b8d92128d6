"""Tokenises only the new part of a prompt, such as an agent's latest turn.

A tokenizer splits its text at added tokens, and encodes what lies between them separately. So a
prompt is cut at its control tokens, and each piece's ids are cached. A piece includes the control
token at each of its ends, since those decide what happens to the spaces next to them.
"""

import re
import threading
from array import array
from collections.abc import Callable, Collection, Iterator
from functools import cache

from blake3 import blake3
from cachetools import LRUCache
from tokenizers import AddedToken

from beamsplit.settings import MIB

CACHE_BYTES = 64 * MIB
ENTRY_BYTES = 300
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
        self._pieces: LRUCache[bytes, array[int]] = LRUCache(max_bytes, _measure_size)
        self._lock = threading.Lock()

    def encode(self, text: str) -> list[int]:
        if len(text) < SHORTEST_CACHED:
            return self._encode(text)
        ids = array("i")
        for position, piece in enumerate(self._cut(text)):
            # Each piece after the first starts with the token that ended the one before.
            ids += self._ids_of(piece)[1:] if position else self._ids_of(piece)
        return ids.tolist()

    def _cut(self, text: str) -> Iterator[str]:
        start = 0
        for match in self._control.finditer(text):
            if self._can_cut(match[0]):
                yield text[start : match.end()]
                start = match.start()
        yield text[start:]

    def _ids_of(self, piece: str) -> "array[int]":
        key = blake3(piece.encode(errors="surrogatepass")).digest()
        with self._lock:
            ids = self._pieces.get(key)
        if ids is None:
            ids = array("i", self._encode(piece))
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


def _measure_size(ids: "array[int]") -> int:
    return ENTRY_BYTES + len(ids) * ids.itemsize
