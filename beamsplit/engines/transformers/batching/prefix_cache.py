"""Keeps the keys and values of recent prompts and replies, within a number of bytes."""

from dataclasses import dataclass, field
from itertools import takewhile
from typing import NamedTuple

import torch
from blake3 import blake3
from cachetools import LRUCache

from beamsplit.engines.transformers.batching.kv_cache import BLOCK_TOKENS, States
from beamsplit.engines.transformers.sequence import Sequence


class PrefixBlock(NamedTuple):
    """A whole media span, or `BLOCK_TOKENS` of text, or the shorter text just before a span."""

    start: int
    end: int
    key: bytes
    """A hash of its tokens and media digests, and of the key of the block before."""


@dataclass
class Chain:
    """One sequence's blocks, and how far the cache has dealt with them."""

    sequence: Sequence
    blocks: list[PrefixBlock] = field(default_factory=list)
    done: int = 0
    """How many blocks have been restored from the cache or offered to it."""
    done_bytes: int = 0
    restored_tokens: int = 0
    salt: str = ""

    def extend(self) -> None:
        """Adds the blocks that the sequence's tokens now fill."""
        sequence = self.sequence
        _, start, key = self.blocks[-1] if self.blocks else (0, 0, self.salt.encode())
        while True:
            span = sequence.spans.get(start)
            later_spans = [at for at in sequence.spans if at > start]
            end = span.end if span else min([start + BLOCK_TOKENS, *later_spans])
            if end > len(sequence.ids):
                return
            content = key, sequence.ids[start:end], span.digests if span else ()
            key = blake3(repr(content).encode()).digest()
            self.blocks.append(PrefixBlock(start, end, key))
            start = end

    def list_reusable(self) -> list[PrefixBlock]:
        """Lists the blocks still to compute, short of the last token, whose logits are needed."""
        if self.sequence.is_scoring:
            return []
        return [block for block in self.blocks[self.done :] if block.end < len(self.sequence.ids)]


class PrefixCache:
    def __init__(self, max_bytes: int) -> None:
        self._blocks: LRUCache[bytes, list[States]] = LRUCache(max_bytes, getsizeof=_measure_size)

    def chain(self, sequence: Sequence, salt: str) -> Chain:
        chain = Chain(sequence, salt=salt)
        if self._blocks.maxsize:
            chain.extend()
        return chain

    def restore(self, chain: Chain) -> None:
        """Copies into the sequence as many of its next blocks as are here."""
        sequence = chain.sequence
        found = list(takewhile(lambda block: block.key in self._blocks, chain.list_reusable()))
        if not found or found[0].start != sequence.computed:
            return
        entries = [self._blocks[block.key] for block in found]
        for layer, *states in zip(sequence.cache.stored, *entries, strict=True):
            layer.update(*(torch.cat(pieces, dim=2) for pieces in zip(*states, strict=True)))
        chain.done += len(found)
        chain.done_bytes += sum(map(_measure_size, entries))
        chain.restored_tokens += found[-1].end - sequence.computed
        sequence.advance(found[-1].end)
        self._touch(chain)

    def save(self, chain: Chain) -> None:
        """Copies out the blocks that the last pass completed. Call it after every pass."""
        if not self._blocks.maxsize:
            return
        chain.extend()
        sequence = chain.sequence
        new = list(takewhile(lambda b: b.end <= sequence.computed, chain.blocks[chain.done :]))
        if not new:
            return
        self._touch(chain)
        for block in new:
            states = [layer.read(block.start, block.end) for layer in sequence.cache.stored]
            chain.done += 1
            chain.done_bytes += _measure_size(states)
            # A sequence that outgrows the cache must not push out its own beginning.
            if chain.done_bytes <= self._blocks.maxsize and block.key not in self._blocks:
                self._blocks[block.key] = [(k.clone(), v.clone()) for k, v in states]
        self._touch(chain)

    def clear(self) -> None:
        self._blocks.clear()

    def _touch(self, chain: Chain) -> None:
        """Marks a chain's blocks as used.

        A block is useless without those before it, so a chain must be evicted from its end."""
        for block in reversed(chain.blocks[: chain.done]):
            self._blocks.get(block.key)


def _measure_size(states: list[States]) -> int:
    return sum(keys.nbytes + values.nbytes for keys, values in states)
