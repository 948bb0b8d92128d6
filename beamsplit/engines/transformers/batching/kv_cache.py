"""One sequence's keys and values, in buffers that grow in place."""

from typing import Any

import torch
from transformers.cache_utils import Cache, DynamicLayer

BLOCK_TOKENS = 16
"""The prefix cache keeps text in blocks of this many tokens."""
SPARE_TOKENS = 256

States = tuple[torch.Tensor, torch.Tensor]
"""Keys and values, each shaped 1, heads, tokens, head size."""


class GrowingLayer(DynamicLayer):
    """One layer's KV cache, in buffers that grow in steps.

    transformers' own layer copies all that it holds for each new token."""

    def __init__(self, window: int | None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.window, self.is_sliding = window, window is not None
        self.length = 0
        self._buffers: tuple[torch.Tensor, ...] = ()
        # The buffers can hold the tokens from the first index up to the second.
        self._start = self._end = 0

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, *args: Any, **kwargs: Any
    ) -> States:
        """Appends tokens, and returns all the states that those tokens may attend to."""
        count = key_states.shape[2]
        if self.length + count > self._end:
            self._grow((key_states, value_states), self.length + count + SPARE_TOKENS)
        keys, values = self.read(self.length, self.length + count)
        keys.copy_(key_states)
        values.copy_(value_states)
        first, self.length = self._first_visible(), self.length + count
        return self.read(first, self.length)

    def read(self, start: int, end: int) -> States:
        keys, values = self._buffers
        offset, count = start - self._start, end - start
        return keys.narrow(2, offset, count), values.narrow(2, offset, count)

    def get_seq_length(self) -> int:
        return self.length

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        first = self._first_visible()
        return self.length + query_length - first, first

    def _first_visible(self) -> int:
        return max(0, self.length - self.window + 1) if self.window else 0

    def _grow(self, like: States, end: int) -> None:
        # What has left the window goes, once the prefix cache has had the chance to copy it.
        start = max(self._start, min(self._first_visible(), self.length - BLOCK_TOKENS))
        buffers = tuple(new.new_empty(*new.shape[:2], end - start, new.shape[3]) for new in like)
        if self.length:
            for buffer, kept in zip(buffers, self.read(start, self.length), strict=True):
                buffer[:, :, : self.length - start] = kept
        self._buffers, self._start, self._end = buffers, start, end
        self.is_initialized = True


class KVCache(Cache):
    def __init__(self, template: Cache) -> None:
        """`template` is the empty cache that transformers would give the model."""
        layers = [
            GrowingLayer(getattr(layer, "sliding_window", None))
            if isinstance(layer, DynamicLayer)
            else layer
            for layer in template.layers
        ]
        super().__init__(layers=layers)
        # A layer that shares another's keys and values stores none.
        self.stored = [layer for layer in layers if isinstance(layer, GrowingLayer)]

    def truncate(self, length: int) -> None:
        """Undoes a forward pass that failed part of the way through the layers."""
        for layer in self.stored:
            layer.length = length
