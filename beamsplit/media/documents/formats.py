"""Tells a file's kind by its bytes, and decodes a text file."""

import codecs
import re

import chardet

from beamsplit.errors import InvalidRequest, quote
from beamsplit.generation import MediaPart
from beamsplit.media.documents.messages import Kind

# Office files are ZIP archives, RTF, or the compound files of before 2007.
STARTS: dict[bytes, Kind] = {
    b"%PDF-": "pdf",
    b"PK\x03\x04": "office",
    b"\xd0\xcf\x11\xe0": "office",
    b"{\\rtf": "office",
    b"II*\0": "tiff",
    b"MM\0*": "tiff",
    b"II+\0": "tiff",
}
CHARSET = re.compile(r"data:[^,]{0,200};\s*charset=\"?([\w-]+)", re.IGNORECASE)
# Python's codecs include these too, which are not character sets. Punycode takes quadratic time.
NOT_CHARSETS = ("punycode", "idna", "unicode-escape", "raw-unicode-escape")
# Windows writes its own supersets under these names, and browsers read them so.
SUPERSETS = {
    "iso8859-1": "cp1252",
    "iso8859-9": "cp1254",
    "tis-620": "cp874",
    "shift_jis": "cp932",
    "gb2312": "gb18030",
    "gbk": "gb18030",
    "euc_kr": "cp949",
}
UNICODE = ("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")
ORDINARY = (
    *(f"cp{number}" for number in (*range(1250, 1259), 874, 932, 949)),
    *("gb18030", "big5", "euc_jp", "koi8-r", "iso8859-2"),
)
# A few accents fit many code pages about as well. The commonest then wins by this much confidence.
HEAD_START = {"cp1252": 0.006}
NAMED = re.compile(
    r"data:application/(pdf)|[^?#]*\.(pdf|docx|pptx|xlsx|odt|odp|ods)($|[?#])", re.IGNORECASE
)
LONGEST_NAME = 2048


def kind_of(data: bytes) -> Kind | None:
    """Returns a file's kind, or None for any other file, which must then be text."""
    # Viewers let a PDF start with other bytes. A text that only mentions the header is not one.
    is_pdf = b"%PDF-" in data[:1024] and b"%%EOF" in data[-1024:]
    starts = (kind for start, kind in STARTS.items() if data.startswith(start))
    return next(starts, "pdf" if is_pdf else None)


def decode_text(data: bytes, part: MediaPart, served_as: str | None = None) -> str:
    """Decodes a text file. `served_as` is the charset that a web server named for the file."""
    source, start = str(part.source), quote(data[:16])
    # A link to a document often leads to a sign-in page, which must not pass for the document.
    for name in (source, part.name or ""):
        if named := NAMED.match(name[:LONGEST_NAME]):
            kind = (named[1] or named[2]).upper()
            raise InvalidRequest(f"it is named as a {kind} but is not one; it starts {start}")
    label = stated[1] if (stated := CHARSET.match(source)) else served_as
    try:
        charset = _choose_charset(data, label)
        text = data.decode(charset)
        text.encode()  # UTF-7 can spell half of a surrogate pair.
    except LookupError:
        raise InvalidRequest(f"its charset {quote(label or '')} is not known") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text:
        raise InvalidRequest(
            f"it is neither a PDF, an Office file nor text in {charset}; it starts {start}. Send a "
            "picture as an image part; name a charset as in data:text/csv;charset=cp850;base64,…"
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def _choose_charset(data: bytes, label: str | None) -> str:
    """Chooses a text file's charset.

    Many clients and servers give every file one label, so text that is Unicode overrules it."""
    stated = codecs.lookup(label).name if label else "utf-8"
    if stated in NOT_CHARSETS:
        raise LookupError
    guesses = chardet.detect_all(
        data,
        ignore_threshold=True,
        max_bytes=len(data) + 1,
        include_encodings=UNICODE + ORDINARY,
        compat_names=False,
    )
    best = max(guesses, key=lambda g: g["confidence"] + HEAD_START.get(g["encoding"] or "", 0))
    if stated in ("utf-8", "ascii") or (best["encoding"] in UNICODE and not data.isascii()):
        return best["encoding"] or "utf-8"
    return SUPERSETS.get(stated, stated)
