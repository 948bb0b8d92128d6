"""Applies each reply's LoRA adapter to its own tokens, in a pass that many replies share."""

from collections import defaultdict
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import Tensor
from torch.nn.functional import linear

from beamsplit.engines.adapters import Adapters
from beamsplit.engines.transformers.model import LoadedModel
from beamsplit.engines.transformers.runners import ModelRunner
from beamsplit.engines.transformers.sequence import Chunk, Sequence
from beamsplit.generation import Generation

Matrices = dict[str, tuple[Tensor, Tensor]]
"""One layer's two matrices, for each adapter that has them. The second is already scaled."""


class LoraRunner:
    """Wraps a runner. The base's weights never change: a hook adds to each adapted layer."""

    def __init__(self, runner: ModelRunner, model: LoadedModel, adapters: Adapters) -> None:
        self._runner = runner
        self._device = model.module.device
        self._names: WeakKeyDictionary[Sequence, str | None] = WeakKeyDictionary()
        self._rows: dict[str, Tensor | None] = {}
        """In the pass that is running, each adapter's tokens. None is all that there are."""
        self._tokens = 0
        layers: defaultdict[torch.nn.Module, Matrices] = defaultdict(dict)
        for name, adapter in adapters.usable.items():
            for path, (down, up) in adapter.read_matrices().items():
                layer = model.module.get_submodule(path)
                target = layer.weight.device, model.module.dtype
                layers[layer][name] = down.to(*target), up.to(*target)
        for layer, matrices in layers.items():
            layer.register_forward_hook(partial(self._adapt, matrices))

    def start(self, generation: Generation) -> Sequence:
        sequence = self._runner.start(generation)
        self._names[sequence] = generation.adapter
        return sequence

    def plan(self, sequences: list[Sequence]) -> list[list[Chunk]]:
        return self._runner.plan(sequences)

    def run(self, chunks: list[Chunk]) -> Tensor:
        owners = [self._names[chunk.sequence] for chunk in chunks for _ in range(chunk.size)]
        names = set(owners)
        self._tokens = len(owners)
        self._rows = {
            name: self._rows_of(name, owners) if len(names) > 1 else None for name in names if name
        }
        return self._runner.run(chunks)

    def _rows_of(self, name: str, owners: list[str | None]) -> Tensor:
        rows = [row for row, owner in enumerate(owners) if owner == name]
        return torch.tensor(rows, device=self._device)

    def _adapt(
        self, matrices: Matrices, _: torch.nn.Module, inputs: tuple[Tensor], output: Tensor
    ) -> None:
        for name in self._rows.keys() & matrices.keys():
            (down, up), rows, states = matrices[name], self._rows[name], inputs[0]
            if rows is None:
                output += linear(linear(states, down), up)
                continue
            # This fails if the layer does not see each token once. The replies then run singly.
            states = states.reshape(self._tokens, down.shape[1])
            rows = rows.to(states.device)
            added = linear(linear(states[rows], down), up)
            output.view(self._tokens, len(up)).index_add_(0, rows, added)
