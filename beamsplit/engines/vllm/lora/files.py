"""Gives vLLM an adapter's files in a form that it reads rightly. It needs no vLLM."""

import json
from pathlib import Path

from safetensors.torch import save_file

from beamsplit.checkpoints.adapter_config import CONFIG
from beamsplit.engines.adapters import WEIGHTS, Adapter, name_matrix_keys


def find_folder(adapter: Adapter, spare: Path) -> Path:
    """Returns the adapter's own folder, or else `spare` with a plain copy of the adapter written to
    it.

    vLLM skips in silence a layer that it knows by another name, and refuses some
    initialisations."""
    has_own_names = all(layer == saved for layer, saved in adapter.layers.items())
    is_plain = isinstance(adapter.config.get("init_lora_weights", True), bool)
    if has_own_names and is_plain and adapter.file.name == WEIGHTS:
        return adapter.file.parent
    weights = {
        key: matrix.contiguous()
        for layer, matrices in adapter.read_matrices().items()
        for key, matrix in zip(name_matrix_keys(layer), matrices, strict=True)
    }
    # The matrices are already scaled, and an alpha that equals the rank scales by 1.
    config = {"r": adapter.rank, "lora_alpha": adapter.rank, "target_modules": [*adapter.layers]}
    spare.mkdir()
    save_file(weights, spare / WEIGHTS)
    (spare / CONFIG).write_text(json.dumps({"peft_type": "LORA", **config}))
    return spare
