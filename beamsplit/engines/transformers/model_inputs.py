"""Builds a transformers model's input from token ids and pixels, through its own processor."""

from typing import Any

import torch
from transformers import BatchFeature

from beamsplit.checkpoint import Checkpoint
from beamsplit.families import NAMO
from beamsplit.generation import Generation
from beamsplit.media.limits import processor_inputs, processor_kwargs


def model_inputs(checkpoint: Checkpoint, generation: Generation) -> Any:
    """Processors take text, but tokenising the prompt again would turn typed markers into real
    ones. So the processor expands the placeholders alone, and the results are spliced in."""
    ids = torch.tensor([generation.context_ids])
    if not generation.media:
        return BatchFeature({"input_ids": ids})
    if checkpoint.family == NAMO:
        from beamsplit.legacy.namo_model import namo_inputs

        return namo_inputs(checkpoint, generation)

    placeholders = [checkpoint.placeholder_id(item.kind) for item in generation.media]
    inputs = _processed(checkpoint, generation, placeholders)
    expanded = inputs["input_ids"]
    ends = (expanded[0] == checkpoint.tokenizer.eos_token_id).nonzero().flatten().tolist()
    slots = [at for at, token_id in enumerate(generation.token_ids) if token_id in placeholders]
    for key, value in inputs.items():
        if isinstance(value, torch.Tensor) and value.shape == expanded.shape:
            filler = int(key == "attention_mask")
            around = ids if key == "input_ids" else torch.full_like(ids, filler)
            inputs[key] = _spliced(around, slots, value, ends)
    return inputs


def _processed(
    checkpoint: Checkpoint, generation: Generation, placeholders: list[int | None]
) -> Any:
    tokenizer = checkpoint.tokenizer
    text = "".join(tokenizer.convert_ids_to_tokens(p) + tokenizer.eos_token for p in placeholders)
    arguments = processor_kwargs(checkpoint) | processor_inputs(generation.media)
    return checkpoint.processor(
        text=[text], add_special_tokens=False, return_tensors="pt", **arguments
    )


def _spliced(
    around: torch.Tensor, slots: list[int], expansions: torch.Tensor, ends: list[int]
) -> torch.Tensor:
    """`around`, with the token at each slot replaced by the next run of `expansions`."""
    pieces, start, run_start = [], 0, 0
    for slot, end in zip(slots, ends, strict=True):
        pieces += [around[:, start:slot], expansions[:, run_start:end]]
        start, run_start = slot + 1, end + 1
    return torch.cat([*pieces, around[:, start:]], dim=1)
