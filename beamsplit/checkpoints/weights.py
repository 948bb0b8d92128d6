"""Reads one file of weights, such as an adapter's or a Dense layer's, in either format."""

from pathlib import Path
from pickle import UnpicklingError
from typing import TYPE_CHECKING

from beamsplit.errors import ConfigError

if TYPE_CHECKING:
    from torch import Tensor


def read_weights(path: Path) -> dict[str, "Tensor"]:
    import torch
    from safetensors.torch import load_file

    if path.suffix == ".safetensors":
        return load_file(path)
    try:
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except UnpicklingError:
        raise ConfigError(
            f"{path} is damaged, or holds Python objects beside its weights, which are not "
            "loaded; save it again as safetensors"
        ) from None
