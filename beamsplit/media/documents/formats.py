"""Tells a PDF from a text file by its bytes, and decodes the text."""

import codecs
import re

from beamsplit.errors import InvalidRequest, quoted
from beamsplit.generation import MediaPart

# UTF-32's little-endian mark starts with UTF-16's, so it comes first.
BYTE_ORDER_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
CHARSET = re.compile(r"data:[^,]{0,200};\s*charset=\"?([\w-]+)", re.IGNORECASE)
# Python's codecs include these too, which are not character sets. Punycode takes quadratic time.
NOT_CHARSETS = ("punycode", "idna", "unicode-escape", "raw-unicode-escape")
NAMED_PDF = re.compile(r"data:application/pdf|[^?#]*\.pdf($|[?#])", re.IGNORECASE)
LONGEST_NAME = 2048
# Word, Excel and PowerPoint files are ZIP archives, or were compound files before 2007.
OFFICE_STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")


def is_pdf(data: bytes) -> bool:
    """Viewers let a PDF start with other bytes. A text that only mentions the header is not one."""
    return data.startswith(b"%PDF-") or (b"%PDF-" in data[:1024] and b"%%EOF" in data[-1024:])


def decode_text(data: bytes, part: MediaPart, served_as: str | None = None) -> str:
    """`served_as` is the charset that a web server named for the file."""
    source, start = str(part.source), quoted(data[:16])
    # A link to a PDF often leads to a sign-in page, which must not pass for the document.
    if any(NAMED_PDF.match(name[:LONGEST_NAME]) for name in (source, part.name or "")):
        raise InvalidRequest(f"it is named as a PDF but is not one; it starts {start}")
    if data.startswith(OFFICE_STARTS):
        raise InvalidRequest(
            "it is neither a PDF nor text, but an Office file or an archive; save it as PDF or CSV"
        )
    marked = (charset for mark, charset in BYTE_ORDER_MARKS.items() if data.startswith(mark))
    stated = CHARSET.match(source)
    # Many servers name one charset for every file, and other text is seldom valid UTF-8.
    usual = served_as if served_as and not _is_utf8(data) else "utf-8"
    charset = next(marked, stated[1] if stated else usual)
    try:
        if codecs.lookup(charset).name in NOT_CHARSETS:
            raise LookupError
        text = data.decode(charset)
        text.encode()  # UTF-7 can spell half of a surrogate pair.
    except LookupError:
        raise InvalidRequest(f"its charset {quoted(charset)} is not known") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InvalidRequest(
            f"it is neither a PDF nor text in {charset}; it starts {start}. Send a picture as an "
            "image part, and name another charset as in data:text/csv;charset=cp1252;base64,…"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _is_utf8(data: bytes) -> bool:
    try:
        return "\0" not in data.decode()
    except UnicodeError:
        return False
