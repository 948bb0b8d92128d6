"""Reads and writes weights one file at a time, so that memory holds a shard and not a model."""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from beamsplit.checkpoints.weights import read_weights
from beamsplit.errors import ConfigError

# Tensors by name. The ingress loads this module too, so torch is imported only for weights.
Shard = dict[str, Any]


def read_shards(folder: Path) -> Iterator[Shard]:
    paths = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    if not paths:
        raise ConfigError(f"{folder} holds no weights (*.safetensors or pytorch_model*.bin)")
    for path in paths:
        try:
            yield read_weights(path)
        except (SafetensorError, RuntimeError, EOFError) as error:
            raise ConfigError(f"{path} is damaged, or holds more than weights") from error


def rename(shard: Shard, names: Mapping[str, str | None]) -> Shard:
    """The first pattern that matches the start of a name replaces it. None drops the weight."""
    result = {}
    for name, tensor in shard.items():
        pattern = next((pattern for pattern in names if re.match(pattern, name)), None)
        if pattern is None:
            raise ConfigError(f"the checkpoint's weight {name!r} has no place in its architecture")
        if (replacement := names[pattern]) is not None:
            result[re.sub(pattern, replacement, name, count=1)] = tensor
    return result


def write_shards(shards: Iterable[Shard], folder: Path) -> None:
    from safetensors.torch import save_file

    homes: dict[str, str] = {}
    size = 0
    for number, shard in enumerate(filter(None, shards), start=1):
        file = f"model-{number:05}.safetensors"
        save_file(_unshare(shard), folder / file, metadata={"format": "pt"})
        homes |= dict.fromkeys(shard, file)
        size += sum(tensor.nbytes for tensor in shard.values())
    index = {"metadata": {"total_size": size}, "weight_map": homes}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


def _unshare(shard: Shard) -> Shard:
    """safetensors refuses tensors that overlap, as tied weights do."""
    result, seen = {}, set()
    for name, tensor in shard.items():
        result[name] = (tensor.clone() if tensor.data_ptr() in seen else tensor).contiguous()
        seen.add(tensor.data_ptr())
    return result
