"""Puts right-to-left text, which a page holds as it is seen, in the order in which it is read."""

import re
import unicodedata
from bisect import bisect_left
from functools import cache
from itertools import compress, count, repeat
from operator import add, eq, gt, sub

from beamsplit.media.documents.notation import LOWERED, MARK_END, RAISED
from beamsplit.media.documents.pdf.calls import Line

# The letters of Hebrew, Arabic, Syriac, Thaana and N'Ko. Arabic's digits run from left to right.
LETTERS = "\u0591-\u065f\u066d-\u06ef\u06fa-\u08ff\ufb1d-\ufdcf\ufdf0-\ufdff\ufe70-\ufefc"
LAM, ALEFS = "\u0644", "\u0622\u0623\u0625\u0627"
# In ems: a gap that is a space, and one that is a space even where PDFium sees one word.
THIN_SPACE, SURE_SPACE = 0.165, 0.375
OPENING, CLOSING = "([{«", ")]}»"
MIRRORED = str.maketrans(OPENING + CLOSING, CLOSING + OPENING)


class Patterns:
    """Compiled when first needed, since every PDF has a new process and most need none."""

    def __init__(self) -> None:
        latin, sign = rf"[^\W\d_{LETTERS}]", "[-+]?[#$€£¥₪]?"
        number = rf"{sign}\d+(?:[-.,:/+\u066b\u066c]\d+)*[%°]?"
        mark = f"[{RAISED}{LOWERED}][^{LETTERS}{MARK_END}]*{MARK_END}"
        self.rtl_word, self.ltr_word = re.compile(f"[{LETTERS}]+"), re.compile(f"{latin}+")
        # A number after a Latin word belongs to it, as in "Windows 11".
        self.ltr_run = re.compile(
            rf"{mark}"
            rf"|\d*{latin}(?:(?:{mark}|[^{LETTERS}|{RAISED}{LOWERED}])*(?:{latin}|\d))?(?:{mark})?"
            rf"|(?:(?<![^ ])|(?![-+])){number}(?:{mark})?"
        )
        self.rtl_run = re.compile(rf"[{LETTERS}](?:(?:(?!{latin})[^|])*[{LETTERS}])?")
        # After Arabic letters, the numbers of a range or a date are laid out from the right.
        self.arabic_range = re.compile(r"(?<=[\u0620-\u064a] )\d+(?:-\d+)+")
        opening, closing = re.escape(OPENING), re.escape(CLOSING)
        self.backward = re.compile(rf"(?<!\S)[{closing}](?=\w)|(?<=\w)[{opening}](?![^\s.,:;،])")


patterns = cache(Patterns)


def has_rtl(text: str) -> bool:
    return not text.isascii() and re.search(f"[{LETTERS}]", text) is not None


def is_mostly_rtl(text: str) -> bool:
    if not has_rtl(text):
        return False
    found = patterns()
    return len(found.ltr_word.sub("", text)) > len(found.rtl_word.sub("", text))


def order_as_seen(line: Line, size: float) -> Line:
    """Lists a line's letters from left to right, as glyphs with their vowel signs and spaces.

    The letters of each glyph are backwards, so that they are right once the line is reversed.
    """
    atoms, indices, lefts, _, rights, _ = line
    middles = list(map(add, lefts, rights))
    order = sorted(range(len(atoms)), key=middles.__getitem__)
    for at in reversed(list(compress(count(), map(eq, middles, middles[1:])))):
        # PDFium reverses the letters of a ligature, unless it split the ligature itself.
        is_split = atoms[at] == LAM and atoms[at + 1] in ALEFS
        atoms[at] = atoms[at + 1] + LAM if is_split else atoms[at] + atoms[at + 1]
        order.remove(at + 1)
    if any(map(unicodedata.combining, set("".join(atoms)))):
        signs = {at for at in order if all(map(unicodedata.combining, atoms[at]))}
        order = [at for at in order if at not in signs] or order
        positions = [middles[at] for at in order]
        for sign in sorted(signs.difference(order)):
            after = bisect_left(positions, middles[sign])
            near = order[max(0, after - 1) : after + 1]
            _, letter = min((abs(middles[at] - middles[sign]), at) for at in near)
            atoms[letter] = atoms[sign] + atoms[letter]
    line = Line._make([*map(values.__getitem__, order)] for values in line)
    atoms, indices, lefts, _, rights, _ = line
    gaps = list(map(sub, lefts[1:], rights))
    for at in compress(count(), map(gt, gaps, repeat(THIN_SPACE * size))):
        is_word = abs(indices[at + 1] - indices[at]) == 1 and (atoms[at] + atoms[at + 1]).isalpha()
        if not is_word or gaps[at] > SURE_SPACE * size:
            atoms[at] += " "
    return line


def to_reading_order(line: str, page_is_rtl: bool) -> str:
    if not has_rtl(line):
        return line
    if page_is_rtl or is_mostly_rtl(line):
        return _reverse(line)
    return patterns().rtl_run.sub(lambda run: _reverse(run[0]), line)


def _reverse(seen: str) -> str:
    found = patterns()
    text = found.ltr_run.sub(lambda run: run[0][::-1], seen)[::-1]
    text = found.arabic_range.sub(lambda run: "-".join(reversed(run[0].split("-"))), text)
    # Some writers store a bracket as it looks, and some as it was typed. Its position says which.
    return found.backward.sub(lambda bracket: bracket[0].translate(MIRRORED), text)
