"""Applies each reply's LoRA adapter to its own tokens, in a pass that many replies share."""

import asyncio
from dataclasses import dataclass
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch
from torch import Tensor
from torch.nn.functional import linear

from beamsplit.engines.adapters import Adapter
from beamsplit.engines.transformers.model import LoadedModel
from beamsplit.engines.transformers.runners import ModelRunner
from beamsplit.engines.transformers.sequence import Chunk, Sequence
from beamsplit.generation import Generation
from beamsplit.settings import AdapterSettings


@dataclass(frozen=True, eq=False)
class Matrices:
    """One adapter's two matrices for each of its layers. The second is already scaled."""

    layers: dict[torch.nn.Module, tuple[Tensor, Tensor]]


class LoraRunner:
    """Wraps a runner. The base's weights never change: a hook adds to each adapted layer."""

    def __init__(self, runner: ModelRunner, model: LoadedModel) -> None:
        self._runner, self._module = runner, model.module
        self.in_use: WeakValueDictionary[AdapterSettings, Matrices] = WeakValueDictionary()
        self._adapters: WeakKeyDictionary[Sequence, Matrices] = WeakKeyDictionary()
        self._hooked: set[torch.nn.Module] = set()
        self._rows: dict[Matrices, Tensor | None] = {}
        """In the pass that is running, each adapter's tokens. None is all that there are."""
        self._tokens = 0

    async def load(self, adapter: Adapter) -> Matrices:
        layers = {}
        for path, (down, up) in (await asyncio.to_thread(adapter.read_matrices)).items():
            layer = self._module.get_submodule(path)
            target = layer.weight.device, self._module.dtype
            layers[layer] = down.to(*target), up.to(*target)
        return Matrices(layers)

    def start(self, generation: Generation) -> Sequence:
        sequence = self._runner.start(generation)
        if generation.adapter:
            self._adapters[sequence] = matrices = self.in_use[generation.adapter]
            for layer in matrices.layers.keys() - self._hooked:
                layer.register_forward_hook(self._adapt)
                self._hooked.add(layer)
        return sequence

    def plan(self, sequences: list[Sequence]) -> list[list[Chunk]]:
        return self._runner.plan(sequences)

    def run(self, chunks: list[Chunk]) -> Tensor:
        if self._hooked:
            owners = [self._adapters.get(c.sequence) for c in chunks for _ in range(c.size)]
            distinct = set(owners)
            self._tokens = len(owners)
            self._rows = {
                each: self._find_rows(each, owners) if len(distinct) > 1 else None
                for each in filter(None, distinct)
            }
        return self._runner.run(chunks)

    def _find_rows(self, adapter: Matrices, owners: list[Matrices | None]) -> Tensor:
        rows = [row for row, owner in enumerate(owners) if owner is adapter]
        return torch.tensor(rows, device=self._module.device)

    def _adapt(self, layer: torch.nn.Module, inputs: tuple[Tensor], output: Tensor) -> None:
        for adapter, rows in self._rows.items():
            if layer not in adapter.layers:
                continue
            (down, up), states = adapter.layers[layer], inputs[0]
            if rows is None:
                output += linear(linear(states, down), up)
                continue
            # This fails if the layer does not see each token once. The replies then run singly.
            states = states.reshape(self._tokens, down.shape[1])
            rows = rows.to(states.device)
            added = linear(linear(states[rows], down), up)
            output.view(self._tokens, len(up)).index_add_(0, rows, added)
