"""What a media replica and its PDF worker say to each other, over the worker's pipes."""

from collections.abc import Iterator
from typing import IO, Any

from msgspec import Struct, msgpack

LENGTH_BYTES = 8


class Drawing(Struct):
    """A page to draw at `size`, in the middle of a white `canvas`. Both are height and width."""

    number: int
    size: tuple[int, int]
    canvas: tuple[int, int]


class Task(Struct):
    file: bytes
    drawings: list[Drawing]
    """With none, the task is to read every page."""
    max_pages: int
    max_pixels: int
    max_characters: int
    memory_bytes: int
    cpu_s: int


class PageRead(Struct, tag=True):
    width: float
    height: float
    text: str
    is_scan: bool


class PageDrawn(Struct, tag=True):
    rgb: bytearray


class Refusal(Struct, tag=True):
    problem: str
    too_large: bool


Answer = PageRead | PageDrawn | Refusal


def send(pipe: IO[bytes], message: Task | Answer) -> None:
    data = msgpack.encode(message)
    pipe.write(len(data).to_bytes(LENGTH_BYTES))
    pipe.write(data)
    pipe.flush()


def receive(pipe: IO[bytes], kind: Any) -> Iterator[Any]:
    """Ends when the other process does, even in the middle of a message."""
    while length := int.from_bytes(pipe.read(LENGTH_BYTES)):
        if len(data := pipe.read(length)) < length:
            return
        yield msgpack.decode(data, type=kind)
