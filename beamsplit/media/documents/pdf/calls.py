"""Calls into PDFium. Those made for every word or object skip ctypes' checks of arguments."""

import ctypes
from collections.abc import Callable
from typing import Any, NamedTuple

from pypdfium2 import raw

Box = tuple[float, float, float, float]
"""Left, bottom, right and top."""


class Line(NamedTuple):
    """Words or letters, each with its index in PDFium's text of the page, and its box."""

    atoms: list[str]
    indices: list[int]
    lefts: list[float]
    tops: list[float]
    """Empty, as `bottoms` is, for a line that is known to have one font and baseline."""
    rights: list[float]
    bottoms: list[float]


def skip_checks(function: Any, result: Any = ctypes.c_int) -> Any:
    """Returns the same function at a third of the cost. It takes only integers and ctypes'
    pointers."""
    quick = ctypes.PYFUNCTYPE(result)(ctypes.cast(function, ctypes.c_void_p).value or 0)
    quick.argtypes = None  # type: ignore[assignment]
    return quick


def point_at_items(values: "ctypes.Array[Any]", step: int = 1) -> list[Any]:
    """Returns a pointer to every `step`th item of an array, for PDFium to write to."""
    size = ctypes.sizeof(values) // len(values)
    return [ctypes.byref(values, index * size) for index in range(0, len(values), step)]


def read_string(getter: Callable[..., int], *arguments: Any) -> str:
    """Reads a string from PDFium, whose getters report a length and then fill a UTF-16 buffer."""
    buffer = ctypes.create_string_buffer(getter(*arguments, None, 0))
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), len(buffer))
    return buffer.raw.decode("utf-16-le", errors="replace").rstrip("\0")


def turn_box(box: Box, turn: int) -> Box:
    """Returns the box on a page whose text runs `turn` quarter turns anticlockwise, once it is
    upright."""
    left, bottom, right, top = box
    for _ in range(turn):
        left, bottom, right, top = bottom, -right, top, -left
    return left, bottom, right, top
