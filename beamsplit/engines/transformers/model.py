"""A loaded transformers model, called in one way whatever its `forward` names the arguments."""

import inspect
from typing import Any

import torch
from transformers import BatchFeature


class LoadedModel:
    def __init__(self, module: Any) -> None:
        self.module = module
        self.text_config = module.config.get_text_config(decoder=True)
        accepted = inspect.signature(module.forward).parameters
        self._cache_key = "cache" if "cache" in accepted else "past_key_values"
        self._selects_logits = "logits_to_keep" in accepted

    def store_weights_by_column(self) -> None:
        """Stores weight matrices by column.

        MKL multiplies a few rows by such a matrix in a quarter less time, and one row in a
        twentieth more. Only the layout changes, and not the shape or the values."""
        if not torch.backends.mkl.is_available() or self.module.dtype != torch.float32:
            return
        for part in self.module.modules():
            if type(part) is torch.nn.Linear and part.weight.is_cpu:
                part.weight.data = part.weight.data.T.contiguous().T

    def row(self, values: list[int]) -> torch.Tensor:
        return torch.tensor([values], device=self.module.device)

    def forward(
        self, inputs: dict[str, Any], cache: Any, indices: list[int] | None = None
    ) -> tuple[torch.Tensor, Any]:
        """Returns the logits after each token in `indices`, or after the last, and the cache."""
        on_device = BatchFeature(inputs).to(self.module.device).to(self.module.dtype)
        options = {self._cache_key: cache, "use_cache": True}
        if self._selects_logits:
            options["logits_to_keep"] = torch.tensor(indices) if indices else 1
        output = self.module(**on_device, **options)
        logits = output.logits[0] if self._selects_logits else output.logits[0, indices or [-1]]
        return logits, getattr(output, self._cache_key)
