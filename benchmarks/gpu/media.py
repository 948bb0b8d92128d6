"""Photos and embeddings, beside vLLM's Python front end."""

import random
from functools import cache, partial

import orjson

from benchmarks import workloads
from benchmarks.gpu.requests import prose
from benchmarks.gpu.streams import BESIDE_PYTHON
from benchmarks.gpu.trial import Figures, Trial, Workload
from benchmarks.workloads import chat
from tests.pictures import asking, image_part, scene

EMBEDDINGS = "/v1/embeddings"
PHOTO_CLIENTS = 8
PHOTOS = 24
SENTENCE_PARTS = (
    ("The pilot", "Our new tenant", "A tired baker", "The night nurse", "Her older brother"),
    ("found", "sold", "forgot to lock", "quietly repaired", "asked about"),
    ("the boat", "an old bicycle", "the garden gate", "a box of letters", "two lamps"),
    ("today.", "last spring.", "after the storm.", "before the shop opened.", "on the way home."),
)


async def show_photos(model: str, trial: Trial) -> Figures:
    warming, small, large = _write_photo_requests(model, trial.chance.random())
    await trial.send(warming, len(warming), model=model)
    alone = await trial.send(small, 1, model=model)
    run = await trial.measure(large, PHOTO_CLIENTS, model=model)
    return {
        "12 MP, requests/s": run.requests_per_s,
        "12 MP, prompt tokens": run.replies[0].usage["prompt_tokens"],
        "12 MP, serving CPU, ms a request": trial.serving_cpu_ms,
        "one small image, first token, ms": alone.first_token_ms,
    }


@cache
def _write_photo_requests(model: str, seed: float) -> list[list[bytes]]:
    """Kept, so that each contender gets the same ones. None of them sees an image twice."""
    small = (image_part(scene(int(seed * 10**6) + n)) for n in range(8))
    asked = [chat(model, asking("What is this?", part), 4) for part in small]
    return [workloads.photos(model, 2, 4), asked, workloads.photos(model, PHOTOS, 4)]


async def embed(trial: Trial) -> Figures:
    def write(texts: str | list[str]) -> bytes:
        return orjson.dumps({"model": "embed", "input": texts, "encoding_format": "base64"})

    chance = trial.chance
    sentences = [write(_write_sentence(chance)) for _ in range(1600)]
    passages = [write([prose(chance, 60) for _ in range(128)]) for _ in range(4)]
    await trial.send(sentences[:160], 32, EMBEDDINGS, "embed")
    alone = await trial.send(sentences[160:200], 1, EMBEDDINGS, "embed")
    batches = await trial.send(passages, 2, EMBEDDINGS, "embed")
    crowd = await trial.measure(sentences[200:], 32, EMBEDDINGS, "embed")
    return {
        "one sentence, requests/s": crowd.requests_per_s,
        "one sentence, serving CPU, ms a request": trial.serving_cpu_ms,
        "one client, ms": 1000 / alone.requests_per_s,
        "128 passages, passages/s": 128 * batches.requests_per_s,
    }


def _write_sentence(chance: random.Random) -> str:
    return " ".join(map(chance.choice, SENTENCE_PARTS))


WORKLOADS = (
    *(
        Workload(
            model,
            partial(show_photos, model),
            {"12 MP, requests/s": f"≥ {gain}"},
            model=model,
            repeats=True,
            **BESIDE_PYTHON,
        )
        for model, gain in (("llava", 3), ("qwen2-vl", 2))
    ),
    Workload(
        "embeddings",
        embed,
        {"one sentence, requests/s": "≥ 1"},
        model="embed",
        repeats=True,
        **BESIDE_PYTHON,
    ),
)
