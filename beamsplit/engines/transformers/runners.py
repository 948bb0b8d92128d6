"""The two ways to run a model: all replies in one pass, or a pass for each."""

from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch
from transformers import DynamicCache

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.transformers.batching.kv_cache import KVCache
from beamsplit.engines.transformers.batching.packing import forward_packed
from beamsplit.engines.transformers.model import LoadedModel
from beamsplit.engines.transformers.model_inputs import build_model_inputs
from beamsplit.engines.transformers.sequence import PREFILL_TOKENS, Chunk, MediaSpan, Sequence
from beamsplit.engines.transformers.spans import split_prompt
from beamsplit.generation import Generation

# On a CPU a full chunk takes as long as twenty tokens do, and running streams would feel it.
CPU_PREFILL_TOKENS_BESIDE_STREAMS = 128


class ModelRunner(Protocol):
    def start(self, generation: Generation) -> Sequence: ...

    def plan(self, sequences: list[Sequence]) -> list[list[Chunk]]:
        """Plans one step's forward passes. The sequences are in their order of arrival."""

    def run(self, chunks: list[Chunk]) -> torch.Tensor:
        """Returns each chunk's `logit_rows`. If a pass of several fails, each may run again."""


class BatchedRunner:
    def __init__(self, checkpoint: Checkpoint, model: LoadedModel) -> None:
        self._checkpoint, self._model = checkpoint, model
        self._template = DynamicCache(config=model.module.config)
        self._on_cpu = model.module.device.type == "cpu"

    def start(self, generation: Generation) -> Sequence:
        sequence = split_prompt(self._checkpoint, self._model, generation)
        sequence.cache = KVCache(self._template)
        return sequence

    def plan(self, sequences: list[Sequence]) -> list[list[Chunk]]:
        """Plans one pass for everyone's text, and one for the media that has waited longest."""
        media = [sequence for sequence in sequences if sequence.next_span]
        text = [sequence for sequence in sequences if not sequence.next_span]
        chunks = [sequence.take_chunk(1) for sequence in text if sequence.remaining == 1]
        prompts = sorted((s for s in text if s.remaining > 1), key=lambda s: s.remaining)
        budget = CPU_PREFILL_TOKENS_BESIDE_STREAMS if chunks and self._on_cpu else PREFILL_TOKENS
        # The prompts share the budget equally, and what a short one leaves goes to the longer.
        for index, sequence in enumerate(prompts):
            chunks.append(sequence.take_chunk(max(1, budget // (len(prompts) - index))))
            budget -= chunks[-1].size
        passes = [chunks] if chunks else []
        return passes + [[sequence.take_chunk(PREFILL_TOKENS)] for sequence in media[:1]]

    def run(self, chunks: list[Chunk]) -> torch.Tensor:
        first = chunks[0].sequence
        if span := first.next_span:
            return self._model.forward(span.inputs, first.cache)[0]
        try:
            return forward_packed(self._model, chunks)
        except Exception:
            for chunk in chunks:
                chunk.sequence.cache.truncate(chunk.start)
            raise


class PlainRunner:
    """Calls the model as `generate` would, with the cache that the model makes for itself."""

    def __init__(self, checkpoint: Checkpoint, model: LoadedModel) -> None:
        self._checkpoint, self._model = checkpoint, model
        self._rope_deltas: WeakKeyDictionary[Sequence, Any] = WeakKeyDictionary()
        self._carried: WeakKeyDictionary[Sequence, dict[str, Any]] = WeakKeyDictionary()

    def start(self, generation: Generation) -> Sequence:
        inputs = build_model_inputs(self._checkpoint, generation)
        sequence = Sequence(inputs["input_ids"][0].tolist())
        if generation.media:
            sequence.spans[0] = MediaSpan(len(sequence.ids), (), dict(inputs))
        # With cross-attention, the reply sees the images that the prompt's last token does.
        carried = inputs.keys() & {"cross_attention_mask"}
        self._carried[sequence] = {key: inputs[key][:, -1:] for key in carried}
        return sequence

    def plan(self, sequences: list[Sequence]) -> list[list[Chunk]]:
        return [[sequence.take_chunk(PREFILL_TOKENS)] for sequence in sequences]

    def run(self, chunks: list[Chunk]) -> torch.Tensor:
        (chunk,) = chunks
        sequence, base = chunk.sequence, self._model.module.base_model
        if span := sequence.next_span:
            inputs = span.inputs
        else:
            inputs = {"input_ids": self._model.row(chunk.ids), **self._carried[sequence]}
        # A Qwen model keeps a reply's position offset on the model, which all replies share.
        base.rope_deltas = self._rope_deltas.get(sequence)
        indices = list(range(chunk.size)) if sequence.is_scoring else None
        logits, sequence.cache = self._model.forward(inputs, sequence.cache, indices)
        self._rope_deltas[sequence] = base.rope_deltas
        return logits
