"""Splits JSONL as people save it: in any of JSON's encodings, with any system's line ends."""

import io
import json
from collections.abc import Iterator
from typing import IO

BLANKS = " \t\r\n\ufeff\xa0\x1a"
"""A file that was joined from several has byte order marks inside, and DOS ends one with Ctrl-Z."""


def split_lines(file: IO[bytes]) -> Iterator[tuple[int, str]]:
    """Yields each line that is not blank, with its number. It closes the file."""
    file.seek(0)
    encoding = json.detect_encoding(file.read(4))
    file.seek(0)
    # A wrong byte is kept as a surrogate, so that its line can be named.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    with io.TextIOWrapper(file, encoding, errors) as lines:
        for number, line in enumerate(lines, 1):
            if text := line.strip(BLANKS):
                yield number, text
