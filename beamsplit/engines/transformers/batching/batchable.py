"""Decides from a model's structure and behaviour whether it can be batched and its KV reused."""

import inspect

import torch
from transformers import DynamicCache

from beamsplit.engines.transformers.batching.kv_cache import KVCache
from beamsplit.engines.transformers.batching.packing import forward_packed
from beamsplit.engines.transformers.model import LoadedModel
from beamsplit.engines.transformers.sequence import Sequence

LAYER_TYPES = {"full_attention", "sliding_attention"}
TRIAL_PROMPTS = (list(range(40, 47)), list(range(60, 64)))
TRIAL_CHUNK = 3
# The relative error that rounding may cause. A token that sees the wrong context causes far more.
FLOAT32_TOLERANCE, HALF_TOLERANCE = 1e-3, 5e-2


@torch.inference_mode()
def find_obstacle(model: LoadedModel) -> str | None:
    """Returns why the model must run one reply at a time, or None."""
    config, module = model.text_config, model.module
    if others := set(getattr(config, "layer_types", None) or ()) - LAYER_TYPES:
        return f"it has {min(others)} layers"
    if getattr(config, "attention_chunk_size", None):
        return "it has chunked_attention layers"
    rope_types = str([getattr(part, "rope_type", "") for part in module.modules()])
    if "dynamic" in rope_types or "longrope" in rope_types:
        return "its RoPE changes with the length of the sequence"
    rope_index = getattr(module.base_model, "get_rope_index", None)
    if rope_index and "mm_token_type_ids" not in inspect.signature(rope_index).parameters:
        return "it does not take its M-RoPE positions from token types"
    try:
        return _run_trial(model)
    except Exception as error:
        # A model that does not keep to transformers' attention interface may fail in any way.
        return f"a trial batch failed with {error!r}"


def _run_trial(model: LoadedModel) -> str | None:
    """Tests packing on this model.

    Two prompts, packed and read in chunks, must give the logits that each does alone."""
    template = DynamicCache(config=model.module.config)
    sequences = [Sequence(ids, cache=KVCache(template)) for ids in TRIAL_PROMPTS]
    for limit in (TRIAL_CHUNK, max(map(len, TRIAL_PROMPTS))):
        chunks = [sequence.take_chunk(limit) for sequence in sequences]
        packed = forward_packed(model, chunks).float()
        for chunk in chunks:
            chunk.sequence.advance(chunk.end)
    if any(layer.length != s.computed for s in sequences for layer in s.cache.stored):
        return "some of its layers do not attend to the text"

    alone = [model.forward({"input_ids": model.row(ids)}, None)[0] for ids in TRIAL_PROMPTS]
    expected = torch.cat(alone).float().log_softmax(-1)
    error = (packed.log_softmax(-1) - expected).std() / expected.std()
    tolerance = FLOAT32_TOLERANCE if model.module.dtype == torch.float32 else HALF_TOLERANCE
    return None if error <= tolerance else "its logits change in a batch"
