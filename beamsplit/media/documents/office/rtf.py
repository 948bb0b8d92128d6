"""Rewrites what anydoc would drop from, or run together in, an RTF file as plain text."""

import re
from dataclasses import dataclass, replace

from beamsplit.errors import InvalidRequest
from beamsplit.media.documents import notation
from beamsplit.media.documents.office.package import Gallery

TOKEN = re.compile(rb"\\([a-z]+)(-?\d{1,10})? ?|\\'..|\\.|[{}]|[\r\n]+|[^\\{}\r\n]+", re.DOTALL)
SIGNS = {b"super": notation.RAISED, b"sub": notation.LOWERED}
LABELS = {b"annotation": "Comment"} | {
    f"{kind}{pages}".encode(): kind.title()
    for kind in ("header", "footer")
    for pages in ("", "l", "r", "f")
}
# Groups that hold settings or code, which must stay as they are.
NOT_TEXT = (b"fonttbl", b"colortbl", b"stylesheet", b"info", b"fldinst", b"listtable", b"pgdsctbl")


@dataclass
class Group:
    """What holds inside a pair of braces."""

    start: int = 0
    sign: str = ""
    hidden_by: frozenset[bytes] = frozenset()
    is_text: bool = True
    is_aside: bool = False
    """It is inside a header, a footer or a comment, which becomes one line."""
    fallbacks: int = 1
    """How many characters stand in for each Unicode character, for older programs."""
    label: str = ""
    picture: list[bytes] | None = None


def rewrite(file: bytes, gallery: Gallery) -> bytes:
    out: list[bytes] = []
    groups, position, open_sign, skipped = [Group()], 0, "", 0
    asides: set[bytes] = set()
    while (token := TOKEN.match(file, position)) and (len(groups) > 1 or not position):
        piece, word, position, group = token[0], token[1], token.end(), groups[-1]
        if word == b"bin":
            data = file[position : (position := position + max(0, int(token[2] or 0)))]
            if group.picture is not None:
                group.picture.append(data.hex().encode())
            continue
        is_letters = word == b"u" or not (word or piece in b"{}" or piece[0] in b"\r\n")
        is_letters = is_letters and piece != b"\\*" and group.is_text
        # A sign may not come between a Unicode character and its stand-in.
        sign = open_sign if skipped and word != b"u" and is_letters else group.sign * is_letters
        if sign != open_sign and piece[0] not in b"\r\n" and not group.hidden_by:
            out.append(_spell((notation.MARK_END if open_sign else "") + sign))
            open_sign = sign
        skipped = group.fallbacks if word == b"u" else max(0, skipped - 1) * is_letters
        if piece == b"{":
            groups.append(replace(group, start=len(out), label="", picture=None))
        elif piece == b"}":
            _close(groups.pop(), out, gallery, asides)
            continue
        elif word:
            piece = _apply(word, int(token[2] or 1), group, out) or piece
        elif group.picture is not None:
            group.picture.append(piece)
        if not (is_letters and group.hidden_by):
            out.append(piece)
    if len(groups) > 1:
        raise InvalidRequest("the RTF file is cut short")
    return b"".join(out)


def _apply(word: bytes, value: int, group: Group, out: list[bytes]) -> bytes | None:
    """Changes the group as a control word says. Returns what to write in the word's place."""
    if word in SIGNS or word in (b"up", b"dn", b"nosupersub"):
        shifted = {b"up": notation.RAISED, b"dn": notation.LOWERED}
        group.sign = (SIGNS | shifted).get(word, "") if value else ""
    elif word in (b"v", b"deleted"):
        group.hidden_by = group.hidden_by | {word} if value else group.hidden_by - {word}
    elif word == b"plain":
        group.sign, group.hidden_by = "", frozenset()
    elif word == b"footnote":
        group.sign = ""
    elif word == b"uc":
        group.fallbacks = value
    elif word in NOT_TEXT:
        group.is_text = False
    elif word == b"nonshppict":  # An older copy of the picture before it.
        group.label = "skipped"
    elif word == b"pict":
        group.picture, group.is_text = [], False
    elif group.is_text and (word == b"shppict" or word in LABELS):
        del out[group.start + 1 :]  # Its `\*` would have the whole group skipped.
        if word in LABELS:
            group.label, group.is_aside = LABELS[word], True
        return b"\n"
    elif group.is_aside and word in (b"par", b"cell", b"tab", b"line"):
        return b" "
    elif group.is_aside and word in (b"pard", b"intbl", b"trowd", b"row", b"cellx"):
        return b"\n"
    return None


def _close(group: Group, out: list[bytes], gallery: Gallery, asides: set[bytes]) -> None:
    if group.picture is not None:
        digits = re.sub(rb"[^0-9a-fA-F]", b"", b"".join(group.picture))
        file = bytes.fromhex(digits[: len(digits) // 2 * 2].decode())
        out[group.start :] = [] if group.is_aside else [_spell(gallery.add(file))]
    elif group.label:
        text = b"".join(out[group.start :]) + b"}"
        is_blank = not any(
            t[0].strip(b"{} \r\n") and t[1] in (None, b"u") for t in TOKEN.finditer(text)
        )
        is_new = not (is_blank or group.label == "skipped" or text in asides)
        ending = notation.NOTE_END + " "
        line = [_spell(f" {notation.NOTE}{group.label}: "), text, _spell(ending)]
        if group.label != "Comment":
            asides.add(text)
            line.append(b"\\par ")
        out[group.start :] = line if is_new else []
    else:
        out.append(b"}")


def _spell(text: str) -> bytes:
    letters = (c if c.isascii() else f"\\u{ord(c) - 65536} " for c in text)
    return f"{{\\uc0 {''.join(letters)}}}".encode()
