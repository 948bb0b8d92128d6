"""Finds damaged pages. PDFium skips what it cannot decode, so such a page looks blank or short."""

import io
import re
import zlib
from collections.abc import Iterator
from contextlib import closing
from functools import cached_property
from typing import Any

import pypdfium2 as pdfium

STREAM = re.compile(rb">>\s*stream\r?\n")
# Fonts, images, colour profiles and attachments. A page's text does not depend on these.
NOT_DRAWING = re.compile(rb"/Length1|/Subtype|/N\s|/Type")
FILTER = re.compile(rb"/(\w+)Decode\b")
# Strings, names and comments, which may hold anything. Drawing commands have up to three letters.
OPERANDS = re.compile(rb"\((?:\\.|[^\\)])*\)|<[\dA-Fa-f\s]*>|/[^\s/<\[(]*|%.*|true|false|null")
NOT_COMMANDS = re.compile(rb"[^\s\0 -~]|[A-Za-z]{4}")
# Each of these leaves an object on the page, if what it refers to can be read.
SHOWING = re.compile(rb"[^(<][)>]\s*(?:Tj|\]\s*TJ)|\sDo\b")
CONTENTS = re.compile(rb"/Contents\s*\[?((?:\s*\d+\s+\d+\s+R)+)")
OBJECT = re.compile(rb"(\d+)\s+\d+\s+obj\b")
DIGITS = bytes((code - 33) % 256 for code in range(256))
PIECE_BYTES = 1 << 20


class Damage:
    """Says which pages are damaged. One quick look at the whole file clears most of them."""

    def __init__(self, pdf: Any, file: bytes) -> None:
        self._pdf, self._file = pdf, file
        is_encrypted = b"/Encrypt" in file[:4096] + file[-4096:]
        streams = () if is_encrypted else _decode_streams(file)
        self._is_suspect = any(data is None for _, data in streams)

    def affects(self, index: int, is_blank: bool) -> bool:
        if not (is_blank or self._is_suspect):
            return False
        # A copy of the page is decrypted, and holds only the streams that the page refers to.
        with closing(pdfium.PdfDocument.new()) as single:
            single.import_pages(self._pdf, [index])
            single.save(saved := io.BytesIO())
        contents = _find_contents(saved.getvalue())
        for header, data in _decode_streams(saved.getvalue()):
            numbers = OBJECT.findall(header)
            is_contents = bool(numbers) and numbers[-1] in contents
            if data is None and (is_contents or b"/Form" in header):
                return True
            if data and is_blank and is_contents and _has_marks(data):
                return True
        return is_blank and not contents and self._has_lost_contents

    @cached_property
    def _has_lost_contents(self) -> bool:
        if b"/ObjStm" in self._file:  # Objects may then be packed out of sight.
            return False
        return not _find_contents(self._file) <= set(OBJECT.findall(self._file))


def _find_contents(file: bytes) -> set[bytes]:
    return {number for found in CONTENTS.findall(file) for number in found.split()[::3]}


def _has_marks(commands: bytes) -> bool:
    return bool(SHOWING.search(commands) or NOT_COMMANDS.search(OPERANDS.sub(b" ", commands)))


def _decode_streams(file: bytes) -> Iterator[tuple[bytes, bytes | None]]:
    """Yields the header of each stream that may draw, and the start of its decoded data.

    The data is None if the stream is corrupt."""
    position = 0
    while match := STREAM.search(file, position):
        start = max(position, file.rfind(b"endobj", position, match.start()))
        header = file[start : match.start()]
        if (position := file.find(b"endstream", match.end())) < 0:
            return
        # A form's resources may name its fonts and images.
        if b"/Form" not in header and NOT_DRAWING.search(header):
            continue
        data, filters = file[match.end() : position], FILTER.findall(header)
        if filters[:1] == [b"ASCII85"]:
            data, filters = _decode_base85(data), filters[1:]
        if filters == [b"Flate"] and data.strip():
            yield header, _inflate(data)
        elif not filters:
            yield header, data


def _inflate(data: bytes) -> bytes | None:
    """Inflates a stream leniently.

    Some writers leave out the checksum or the last block, and lose nothing by it."""
    inflater = zlib.decompressobj()
    try:
        start = piece = inflater.decompress(data, PIECE_BYTES)
        while len(piece) == PIECE_BYTES and not inflater.eof:
            piece = inflater.decompress(inflater.unconsumed_tail, PIECE_BYTES)
        if inflater.eof or data.rstrip(b"\r\n").endswith(b"\0\0\xff\xff"):
            return start
        unchecked = zlib.decompressobj(-zlib.MAX_WBITS)
        unchecked.decompress(data[2:])
    except zlib.error:
        return None
    return start if unchecked.eof else None


def _decode_base85(data: bytes) -> bytes:
    """As `base64.a85decode`, which takes longer than PDFium does to read the whole page.

    Each group of five digits is one lane of a large integer, so all are worked out at once.
    """
    digits = data.partition(b"~")[0].translate(None, b" \t\r\n").replace(b"z", b"!!!!!")
    padding = -len(digits) % 5
    digits = (digits + b"u" * padding).translate(DIGITS)
    lanes, total = bytearray(len(digits)), 0
    for nth in range(5):
        lanes[4::5] = digits[nth::5]
        total = total * 85 + int.from_bytes(lanes)
    decoded = bytearray(total.to_bytes(len(lanes)))
    del decoded[::5]
    return bytes(decoded[: len(decoded) - padding])
