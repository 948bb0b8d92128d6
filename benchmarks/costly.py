"""Requests that are cheap to send and could be costly to serve. No two calls make the same one."""

import gzip
import itertools
import random
from typing import Any

import orjson
from PIL import Image

from benchmarks.load import Json
from benchmarks.workloads import WORDS
from tests.pictures import asking, data_url, encoded

HELLO = [{"role": "user", "content": "Hello"}]

_numbers = itertools.count(1)


def chat(**fields: Any) -> bytes:
    return orjson.dumps({"model": "text", "messages": HELLO, "max_tokens": 1} | fields)


def junk(lists: int) -> bytes:
    return chat(junk=orjson.Fragment(b"[" + b"[]," * lists + b"[]]"))


def prose(characters: int) -> bytes:
    text = " ".join(random.choices(WORDS, k=characters // 6))[:characters]
    return chat(messages=[{"role": "user", "content": text}])


def turns(count: int) -> bytes:
    roles = itertools.islice(itertools.cycle(("user", "assistant")), count)
    return chat(messages=[{"role": role, "content": f"Turn {next(_numbers)}"} for role in roles])


def wrong_parts(count: int) -> bytes:
    return chat(messages=[{"role": "user", "content": [{"type": "txt"}]}] * count)


def tools(count: int, properties: int) -> bytes:
    def tool() -> Json:
        keys = (f"k{next(_numbers):x}" for _ in range(properties))
        schema = {"type": "object", "properties": {key: {"type": "string"} for key in keys}}
        return {"function": {"name": f"tool{next(_numbers)}", "parameters": schema}}

    return chat(tools=[tool() for _ in range(count)])


def regex(template: str) -> bytes:
    return chat(regex=f"{template}{next(_numbers)}")


def flat_pngs(side: int, mode: str = "RGBA", count: int = 1) -> bytes:
    png = encoded(Image.new(mode, (side, side), (next(_numbers) % 256, 99, 33, 200)[: len(mode)]))
    # Bytes after its end make each copy a new file.
    urls = (data_url(png + bytes(number)) for number in range(count))
    parts = ({"type": "image_url", "image_url": {"url": url}} for url in urls)
    return chat(model="vision", messages=asking("What is it?", *parts))


def padded(size: int) -> bytes:
    """One string in an ignored field, which costs as much to read as base64 does."""
    return chat(junk="A" * size)


def bomb(size: int) -> bytes:
    return gzip.compress(padded(size))
