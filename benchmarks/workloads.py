"""Request bodies. No prompt or photo is made twice, so that no cache is ever warm."""

import base64
import io
import itertools
import random
import secrets
from functools import cache
from typing import Any

import orjson
from PIL import Image, ImageChops

from benchmarks.load import Json
from benchmarks.media import photo
from tests.pictures import asking, data_url, encoded

# Each is one token for SmolLM2, and for most other models.
WORDS = ("river", "stone", "market", "window", "garden", "paper", "winter", "bridge", "music")
NOTE = {
    "type": "function",
    "function": {
        "name": "note",
        "parameters": {"type": "object", "properties": {"text": {"type": "string"}}},
    },
}

_shifts = itertools.count(secrets.randbelow(2000))


def chat(model: str, messages: list[Json], tokens: int, **fields: Any) -> bytes:
    """A greedy stream of exactly `tokens` tokens."""
    sampling = {"max_tokens": tokens, "ignore_eos": "tools" not in fields, "temperature": 0}
    stream = {"stream": True, "stream_options": {"include_usage": True}}
    return orjson.dumps({"model": model, "messages": messages, **sampling, **stream, **fields})


def question(words: int = 3) -> list[Json]:
    about = " ".join(random.choices(WORDS, k=words))
    content = f"{secrets.randbelow(10**6):06}. Write a long story with these words: {about}"
    return [{"role": "user", "content": content}]


def texts(model: str, count: int, tokens: int, words: int = 3, **fields: Any) -> list[bytes]:
    return [chat(model, question(words), tokens, **fields) for _ in range(count)]


def photos(model: str, count: int, tokens: int) -> list[bytes]:
    return [chat(model, asking("What is this?", photo_part()), tokens) for _ in range(count)]


def photo_part() -> Json:
    """A 12 MP JPEG. One scene is shifted each time, so that the bytes and the pixels are new."""
    shift = next(_shifts)
    jpeg = encoded(ImageChops.offset(_scene(), 37 * shift, 11 * shift), "JPEG", quality=90)
    return {"type": "image_url", "image_url": {"url": data_url(jpeg, "image/jpeg")}}


@cache
def _scene() -> Image.Image:
    return Image.open(io.BytesIO(base64.b64decode(photo(0, None).partition(",")[2]))).copy()
