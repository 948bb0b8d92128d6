"""Namo-500M V1, from transformers' own Qwen2 and AIMv2. It loads what namo.py converted."""

from collections.abc import Sequence
from functools import wraps
from typing import Any

import torch
from torch import nn
from transformers import Aimv2VisionConfig, Aimv2VisionModel, BatchFeature, Qwen2ForCausalLM

from beamsplit.checkpoint import Checkpoint
from beamsplit.generation import Generation
from beamsplit.placeholders import expand_ids


class Connector(nn.Module):
    """Makes one token of each two by two patches."""

    def __init__(self, tower_width: int, text_width: int) -> None:
        super().__init__()
        merged = 4 * tower_width
        self.merge = nn.Linear(merged, text_width, bias=False)
        self.norm = nn.LayerNorm(text_width)
        self.gate = nn.Linear(text_width, merged, bias=False)
        self.up = nn.Linear(text_width, merged, bias=False)
        self.down = nn.Linear(merged, text_width, bias=False)

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        """`patches` is rows, columns, width."""
        rows, columns, width = patches.shape
        cells = patches.reshape(rows // 2, 2, columns // 2, 2, width).transpose(1, 2)
        hidden = nn.functional.gelu(self.norm(self.merge(cells.reshape(-1, 4 * width))))
        tokens: torch.Tensor = self.down(nn.functional.silu(self.gate(hidden)) * self.up(hidden))
        return tokens


class NamoModel(Qwen2ForCausalLM):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        tower = Aimv2VisionConfig(**config.tower, is_native=True, use_head=False)
        tower._attn_implementation = config._attn_implementation
        self.tower = Aimv2VisionModel(tower)
        self.tower.set_submodule("rms_norm", nn.Identity())  # Namo reads a block's output as it is.
        self.connector = Connector(tower.hidden_size, config.hidden_size)
        self.post_init()  # type: ignore[no-untyped-call]

    @wraps(Qwen2ForCausalLM.forward)  # The engine reads which options it takes.
    def forward(
        self, input_ids: torch.Tensor, images: Sequence[torch.Tensor] = (), **options: Any
    ) -> Any:
        slots = input_ids == self.config.image_token_id
        embeddings = self.model.embed_tokens(input_ids.masked_fill(slots, 0))
        if images:
            embeddings[slots] = torch.cat([self._encode_image(image) for image in images]).to(
                embeddings
            )
        return super().forward(inputs_embeds=embeddings, **options)

    def _encode_image(self, image: torch.Tensor) -> Any:
        rows, columns = (side // self.config.tower["patch_size"] for side in image.shape[-2:])
        patches = self.tower(image).last_hidden_state
        return self.connector(patches.reshape(rows, columns, -1))


def build_namo_inputs(checkpoint: Checkpoint, generation: Generation) -> BatchFeature:
    """Builds the model's inputs. Images differ in size, so they go as a list of tensors."""
    ids = expand_ids(checkpoint, generation.token_ids, generation.media)
    normalise = checkpoint.processor.image_processor
    images = [normalise(item.pixels, return_tensors="pt").pixel_values for item in generation.media]
    input_ids = torch.tensor([[*ids, *generation.progress.token_ids]])
    return BatchFeature({"input_ids": input_ids, "images": images})
