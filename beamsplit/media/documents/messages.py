"""What a media replica and its worker say to each other, over the worker's pipes."""

from collections.abc import Iterator
from typing import IO, Any, Literal

from msgspec import Struct, msgpack

from beamsplit.errors import TooLarge

LENGTH_BYTES = 8
Kind = Literal["pdf", "office", "tiff"]


class Drawing(Struct):
    """A page to draw at `size`, in the middle of a white `canvas`. Both are height and width."""

    number: int
    size: tuple[int, int]
    canvas: tuple[int, int]


class Task(Struct):
    file: bytes
    kind: Kind
    drawings: list[Drawing]
    """With none, the task is to read every page."""
    max_pages: int
    max_pixels: int
    max_characters: int
    memory_bytes: int
    cpu_s: int

    def check_pages(self, count: int, what: str = "pages") -> None:
        if count > self.max_pages:
            raise TooLarge(f"it has {count:,} {what}; the limit is {self.max_pages:,}")


class PageRead(Struct, tag=True):
    width: float
    height: float
    text: str
    is_scan: bool
    number: int | None = None
    """For a picture, what to draw it by. A page is drawn by its position."""


class TextRead(Struct, tag=True):
    """An Office file's Markdown. A `PageRead` follows for each picture in it."""

    text: str


class PageDrawn(Struct, tag=True):
    rgb: bytearray


class Refusal(Struct, tag=True):
    problem: str
    too_large: bool


Answer = TextRead | PageRead | PageDrawn | Refusal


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
