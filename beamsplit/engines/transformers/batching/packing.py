"""Runs chunks of many sequences in one forward pass, end to end and with no padding.

The weights are read once for all of them, which is the gain. Only attention is done a sequence at
a time, over that sequence's own KV cache, so a sequence joins or leaves with nothing to copy.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from transformers import AttentionInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from beamsplit.engines.transformers.batching.kv_cache import States
from beamsplit.engines.transformers.model import LoadedModel
from beamsplit.engines.transformers.sequence import Chunk

ATTENTION = "beamsplit_packed"


def forward_packed(model: LoadedModel, chunks: list[Chunk]) -> torch.Tensor:
    """Returns the logits that follow each chunk of text, `logit_rows` for each."""
    inputs = {
        "input_ids": model.row([token_id for chunk in chunks for token_id in chunk.ids]),
        "position_ids": model.row([position for chunk in chunks for position in chunk.positions]),
    }
    ends = zip(chunks, accumulate(chunk.size for chunk in chunks), strict=True)
    last_tokens = [at for chunk, end in ends for at in range(end - chunk.logit_rows, end)]
    cache = PackedCache(chunks, eager=model.text_config._attn_implementation == "eager")
    with _use_packed_attention(model.text_config):
        return model.forward(inputs, cache, last_tokens)[0]


class PackedStates(NamedTuple):
    """What a layer passes from the cache to attention, in place of its keys and values."""

    cache: "PackedCache"
    states: list[States]
    window: int | None


class PackedCache:
    """The KV caches of all the replies in one pass.

    It has no length, so a model that asks for one fails instead of getting a wrong one."""

    def __init__(self, chunks: list[Chunk], eager: bool) -> None:
        self._caches = [chunk.sequence.cache for chunk in chunks]
        self._sizes = [chunk.size for chunk in chunks]
        self._eager = eager
        self._masks: dict[tuple[object, ...], torch.Tensor] = {}

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, layer_idx: int, *_: Any, **__: Any
    ) -> tuple[PackedStates, PackedStates]:
        layers = [cache.layers[layer_idx] for cache in self._caches]
        new = zip(layers, self._split(keys), self._split(values), strict=True)
        packed = PackedStates(self, [layer.update(k, v) for layer, k, v in new], layers[0].window)
        return packed, packed

    def attend(
        self, module: torch.nn.Module, queries: torch.Tensor, packed: PackedStates, **options: Any
    ) -> torch.Tensor:
        attention = _find_eager_attention(module) if self._eager else sdpa_attention_forward
        outputs = []
        for query, (keys, values) in zip(self._split(queries), packed.states, strict=True):
            mask = self._make_mask(query, keys.shape[2], packed.window)
            outputs.append(attention(module, query, keys, values, mask, **options)[0])
        return torch.cat(outputs, dim=1)

    def _split(self, states: torch.Tensor) -> tuple[torch.Tensor, ...]:
        return states.split_with_sizes(self._sizes, dim=2)

    def _make_mask(
        self, query: torch.Tensor, length: int, window: int | None
    ) -> torch.Tensor | None:
        """Makes the attention mask for queries that are the last of `length` tokens.

        A lone query may see all that it is given."""
        if (count := query.shape[2]) == 1:
            return None
        if (key := (count, length, window, query.device)) not in self._masks:
            hidden = query.new_full((1, 1, count, length), torch.finfo(query.dtype).min)
            mask = hidden.triu(length - count + 1)
            self._masks[key] = mask + hidden.tril(length - count - window) if window else mask
        return self._masks[key]


def _find_eager_attention(module: torch.nn.Module) -> Callable[..., Any]:
    """Finds the model's own eager attention, which may add what SDPA lacks, such as sinks."""
    source: Any = inspect.getmodule(type(module))
    attention: Callable[..., Any] = source.eager_attention_forward
    return attention


def _attention(
    module: torch.nn.Module,
    query: torch.Tensor,
    key: PackedStates,
    value: PackedStates,
    attention_mask: None,
    **options: Any,
) -> tuple[torch.Tensor, None]:
    return key.cache.attend(module, query, key, **options), None


AttentionInterface.register(ATTENTION, _attention)


@contextmanager
def _use_packed_attention(config: Any) -> Iterator[None]:
    # Media spans go through the model's own attention and masks, so the change cannot be for good.
    own, config._attn_implementation = config._attn_implementation, ATTENTION
    try:
        yield
    finally:
        config._attn_implementation = own
