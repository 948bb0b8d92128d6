"""Builds a transformers model's input from token ids and pixels, through its own processor."""

import pkgutil
from typing import Any

import torch
from transformers import BatchFeature

from beamsplit.checkpoint import Checkpoint
from beamsplit.generation import Generation
from beamsplit.processing import processor_inputs, processor_kwargs


def model_inputs(checkpoint: Checkpoint, generation: Generation) -> Any:
    """Processors take text, but tokenising the prompt again would turn typed markers into real
    ones. So the processor expands the placeholders alone, and the results are spliced in."""
    ids = torch.tensor([generation.context_ids])
    if not generation.media:
        return BatchFeature({"input_ids": ids})
    if checkpoint.family.model_inputs:
        return pkgutil.resolve_name(checkpoint.family.model_inputs)(checkpoint, generation)

    placeholders = [checkpoint.placeholder_id(item.kind) for item in generation.media]
    tokenizer = checkpoint.tokenizer
    text = "".join(tokenizer.convert_ids_to_tokens(p) + tokenizer.eos_token for p in placeholders)
    options = processor_kwargs(checkpoint) | processor_inputs(generation.media)
    inputs = checkpoint.processor(
        text=[text], add_special_tokens=False, return_tensors="pt", **options
    )
    expanded = inputs["input_ids"]
    ends = (expanded[0] == tokenizer.eos_token_id).nonzero().flatten().tolist()
    slots = [at for at, token_id in enumerate(generation.token_ids) if token_id in placeholders]
    for key, value in inputs.items():
        if isinstance(value, torch.Tensor) and value.shape == expanded.shape:
            filler = int(key == "attention_mask")
            around = ids if key == "input_ids" else torch.full_like(ids, filler)
            inputs[key] = _spliced(around, slots, value, ends)
    return inputs


def _spliced(
    around: torch.Tensor, slots: list[int], expansions: torch.Tensor, ends: list[int]
) -> torch.Tensor:
    """`around`, with the token at each slot replaced by the next run of `expansions`."""
    pieces, start, run_start = [], 0, 0
    for slot, end in zip(slots, ends, strict=True):
        pieces += [around[:, start:slot], expansions[:, run_start:end]]
        start, run_start = slot + 1, end + 1
    return torch.cat([*pieces, around[:, start:]], dim=1)
