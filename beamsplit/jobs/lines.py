"""Reads a batch's JSONL in bounded memory: checks each line, and orders them all."""

import os
import tempfile
from collections.abc import AsyncIterable, Callable
from typing import IO, Any, NamedTuple

from beamsplit.errors import InvalidRequest, quote
from beamsplit.jobs.order import make_prefix_key
from beamsplit.jobs.text import split_lines
from beamsplit.runtime.offload import INLINE_S, LONG_S, offload

MOST_PROBLEMS = 100
LONGEST_ID = 512
LONGEST_MODEL = 256


class BatchLine(NamedTuple):
    custom_id: str
    body: dict[str, Any]


class Problem(NamedTuple):
    """Why a batch cannot run."""

    code: str
    message: str
    param: str | None = None
    line: int | None = None


class LineEntry(NamedTuple):
    """What is kept in memory for a line."""

    number: int
    """As an editor counts it, from 1 and with blank lines."""
    custom_id: str
    model: str
    offset: int
    size: int


class BatchInput:
    """A batch's lines, in a temporary file from which they can be read in any order."""

    def __init__(self, parse: Callable[[bytes], BatchLine], most_lines: int) -> None:
        self.entries: list[LineEntry] = []
        """In the file's order. A line's index is its place here."""
        self.order: list[int] = []
        self.problems: list[Problem] = []
        self._parse, self._most_lines = parse, most_lines
        self._spool = tempfile.TemporaryFile()  # noqa: SIM115 (`close` closes it)

    async def load(self, pieces: AsyncIterable[bytes]) -> None:
        with tempfile.TemporaryFile() as original:
            async for piece in pieces:
                await offload(INLINE_S, original.write, piece)
            is_large = original.tell() > 2**20
            await offload(2 * LONG_S if is_large else INLINE_S, self._scan, original)

    def read(self, index: int) -> bytes:
        entry = self.entries[index]
        return os.pread(self._spool.fileno(), entry.size, entry.offset)

    def close(self) -> None:
        self._spool.close()

    def _scan(self, original: IO[bytes]) -> None:
        keys: list[bytes] = []
        numbers: dict[str, int] = {}
        models: dict[str, str] = {}
        for count, (number, text) in enumerate(split_lines(original), 1):
            if count > self._most_lines:
                limit = f"A batch may have {self._most_lines:,} requests, and this is one more."
                self.problems.append(Problem("too_many_requests", limit, line=number))
                break
            try:
                line = self._parse(data := _encode(text))
                _check_id(line.custom_id, numbers.setdefault(line.custom_id, number), number)
            except InvalidRequest as error:
                self.problems.append(Problem(error.any_code, error.message, error.param, number))
                if len(self.problems) == MOST_PROBLEMS:
                    break
                continue
            model = line.body.get("model")
            model = model[:LONGEST_MODEL] if isinstance(model, str) else "auto"
            model = models.setdefault(model, model)
            offset, size = self._spool.tell(), self._spool.write(data)
            self.entries.append(LineEntry(number, line.custom_id, model, offset, size))
            keys.append(make_prefix_key(line.body))
        if not (self.entries or self.problems):
            self.problems.append(Problem("empty_file", "The file has no requests."))
        self._spool.flush()
        self.order = sorted(range(len(keys)), key=lambda i: (self.entries[i].model, keys[i]))


def _encode(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError as error:
        message = f"The line is not UTF-8, from character {error.start + 1}. Save it as UTF-8."
        raise InvalidRequest(message, code="invalid_json_line") from None


def check_custom_id(custom_id: str, param: str = "custom_id") -> None:
    if not 0 < len(custom_id) <= LONGEST_ID:
        message = f"{param} has {len(custom_id):,} characters; it needs 1 to {LONGEST_ID}."
        raise InvalidRequest(message, param)


def _check_id(custom_id: str, first_number: int, number: int) -> None:
    check_custom_id(custom_id)
    if first_number != number:
        message = f"custom_id {quote(custom_id)} is on line {first_number} too; each needs its own."
        raise InvalidRequest(message, "custom_id", "duplicate_custom_id")
