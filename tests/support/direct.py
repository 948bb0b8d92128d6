"""Drives the transformers engine with no server, and says what `generate` makes of the same."""

import asyncio
import hashlib
import random
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.transformers.engine import TransformersEngine
from beamsplit.engines.transformers.model_inputs import build_model_inputs
from beamsplit.generation import Generation, Media, Sampling, merge_deltas
from beamsplit.settings import parse_settings
from tests.pictures import scene


def engine_for(source, **engine_args):
    model = {"name": "m", "source": str(source), "engine": "transformers"}
    settings = parse_settings({"models": [model | {"engine_args": {"threads": 1, **engine_args}}]})
    return TransformersEngine(Checkpoint(settings.models[0]))


def words(seed, count):
    return random.Random(seed).choices(range(1000, 20000), k=count)


def picture(seed, size=(128, 96)):
    return _media("image", np.array(scene(seed, size)))


def clip(seed, frames=4, size=(64, 64), fps=2.0):
    pixels = np.stack([np.array(scene(seed + index, size)) for index in range(frames)])
    return _media("video", pixels, fps=fps)


def _media(kind, pixels, **fields):
    return Media(kind, pixels, hashlib.sha256(pixels.tobytes()).hexdigest(), tokens=1, **fields)


def request(engine, *parts, grammar=None, **sampling):
    """Each part is a list of token ids, a picture or a clip."""
    media = tuple(part for part in parts if isinstance(part, Media))
    ids = []
    for part in parts:
        ids += [engine._checkpoint.placeholder_id(part.kind)] if isinstance(part, Media) else part
    sampling = Sampling(**{"max_tokens": 6, "temperature": 0, "logprobs": 0, **sampling})
    return Generation("id", tuple(ids), sampling, media=media, grammar=grammar)


async def reply(engine, generation):
    return merge_deltas([delta async for delta in engine.generate(generation)])


async def together(engine, generations):
    return await asyncio.gather(*(reply(engine, generation) for generation in generations))


def assert_as_generate_would(engine, generation, made):
    """The tokens are the same, and so are their logprobs, which show a smaller fault."""
    count = generation.max_tokens_left
    output = engine._model.generate(
        **build_model_inputs(engine._checkpoint, generation).to(torch.float32),
        do_sample=False,
        max_new_tokens=count,
        eos_token_id=None,
        repetition_penalty=1,
        return_dict_in_generate=True,
        output_logits=True,
    )
    assert list(made.token_ids) == output.sequences[0, -count:].tolist()
    best = torch.cat(output.logits).log_softmax(-1).max(-1).values.tolist()
    assert [entry.logprob for entry in made.logprobs] == pytest.approx(best, abs=1e-3)


@contextmanager
def passes(engine):
    """Yields a list that gains the token ids of each forward pass."""
    seen = []
    hook = engine._model.register_forward_pre_hook(
        lambda _, __, inputs: seen.append(inputs["input_ids"][0].tolist()), with_kwargs=True
    )
    with hook:
        yield seen
