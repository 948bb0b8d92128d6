"""Names the blocks of a prompt, and remembers which of them a replica has seen."""

import zlib
from collections import deque
from collections.abc import Collection, Iterator
from contextlib import suppress

from beamsplit.generation import Blocks, Generation, Media

BLOCK_TOKENS = 256
# An index holds between one and two times this many: as many tokens as a large GPU's KV cache.
INDEXED_BLOCKS = 4096
REPORTED_PROMPTS = 128


def split_into_blocks(generation: Generation) -> Blocks:
    """Cuts a prompt into blocks: `BLOCK_TOKENS` of text, or an image with the text before it.

    A key covers the earlier blocks too. Python hashes integers alike in every process, so
    every router finds the same keys. A collision costs only a cache miss."""
    ids, blocks = generation.token_ids + generation.progress.token_ids, {}
    # An adapter's prompts share no cache with its base's, or with another adapter's.
    # Nor do prompts with different salts.
    key = zlib.crc32(repr((generation.adapter, generation.sampling.cache_salt)).encode())
    start = image_tokens = 0
    for stop, item in (*_find_placeholders(generation), (len(ids), None)):
        while (end := start + BLOCK_TOKENS) <= stop:
            key = hash((key, ids[start:end]))
            blocks[key], start = end + image_tokens, end
        if item:
            key = hash((key, ids[start:stop], zlib.crc32(item.digest.encode())))
            start, image_tokens = stop + 1, image_tokens + item.tokens - 1
            blocks[key] = start + image_tokens
    return blocks


def _find_placeholders(generation: Generation) -> Iterator[tuple[int, Media]]:
    position = -1
    for item in generation.media:
        position += 1
        # A prompt for an engine that takes text may have none. Its images then count as its start.
        with suppress(ValueError):
            position = generation.token_ids.index(
                generation.placeholder_ids.get(item.kind), position
            )
        yield position, item


class PrefixIndex:
    """The blocks that one replica probably has cached. Those least recently seen are dropped."""

    def __init__(self, size: int = INDEXED_BLOCKS) -> None:
        self._size = size
        self._newer: set[int] = set()
        self._older: set[int] = set()

    def add(self, keys: Collection[int]) -> None:
        # Dropping a whole set at once spares each request a Python loop over its blocks.
        if len(self._newer) >= self._size:
            self._newer, self._older = set(), self._newer
        self._newer.update(keys)

    def count_cached_tokens(self, blocks: Blocks) -> int:
        """Counts the tokens up to the end of the last of `blocks` that is here."""
        found = (filter(keys.__contains__, reversed(blocks)) for keys in (self._newer, self._older))
        return max(next(map(blocks.__getitem__, keys), 0) for keys in found)


class RecentPrompts:
    """A replica's latest prompts, for the routers that did not send them.

    A conversation's next prompt extends its last, so the key of the final block is enough."""

    def __init__(self) -> None:
        self._keys: deque[int] = deque(maxlen=REPORTED_PROMPTS)

    def add(self, generation: Generation) -> None:
        if generation.blocks:
            self._keys.append(next(reversed(generation.blocks)))

    def get_routing_stats(self) -> dict[str, list[int]]:
        return {"blocks": list(self._keys)}
