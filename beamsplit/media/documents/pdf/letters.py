"""Cuts a page's characters into runs, asking PDFium for as few positions as it can.

A line that one command draws has one font and baseline, so only the ends of its words are looked
up. Any other line is looked up letter by letter.
"""

import ctypes
import math
import re
from collections import Counter
from collections.abc import Sequence
from itertools import accumulate, compress, count, pairwise, repeat
from operator import and_, gt, ne, or_, sub
from typing import Any

from pypdfium2 import raw

from beamsplit.media.documents.pdf import bidi
from beamsplit.media.documents.pdf.calls import Box, Line, point_at_items, skip_checks, turn_box
from beamsplit.media.documents.pdf.runs import GAP, Run

Font = tuple[float, float, bool]
"""A character's baseline and size, and whether it lies at another angle than the page."""
# PDFium's mark for a hyphen at the end of a line, after which it puts no line break.
HYPHEN = "\x02"
LINE = re.compile(r"[^\r\n\x02 ][^\r\n\x02]*\x02?|\x02")
LETTER = re.compile(r"[^ ] *")
SAMPLES = 9
BATCH = 256
FIRST_IDEOGRAPH = "\u2e80"

get_box = skip_checks(raw.FPDFText_GetLooseCharBox)
get_origin = skip_checks(raw.FPDFText_GetCharOrigin)
get_matrix = skip_checks(raw.FPDFText_GetMatrix)
get_size = skip_checks(raw.FPDFText_GetFontSize, ctypes.c_double)
get_code = skip_checks(raw.FPDFText_GetUnicode, ctypes.c_uint)
count_rects = skip_checks(raw.FPDFText_CountRects)
is_unmapped = skip_checks(raw.FPDFText_HasUnicodeMapError)

# PDFium writes its answers to these.
_boxes, _origin = (ctypes.c_float * (4 * BATCH))(), (ctypes.c_double * 2)()
_matrix = (ctypes.c_float * 6)()
_box_outputs, _origin_outputs = point_at_items(_boxes, 4), point_at_items(_origin)
_box_values = memoryview(_boxes).cast("B").cast("f")


class Letters:
    """The text of one page. Positions are those on the page once its text is upright."""

    def __init__(self, textpage: Any, visible: Box) -> None:
        self._page = ctypes.byref(textpage.raw.contents)
        self.text = _read_text(textpage, self._page)
        self.turn, self._is_vertical = self._find_direction()
        self.visible = turn_box(visible, self.turn)
        self.runs: list[Run] = []
        self.askew: list[Run] = []
        """Text at another angle than the rest, such as a watermark or the label of an axis."""
        self.unmapped: list[Run] = []
        """Those of both kinds whose font does not say which letters it holds."""
        self._was_row = False
        has_rtl = bidi.has_rtl(self.text)
        for match in LINE.finditer(self.text):
            line, start = match[0].rstrip(" "), match.start()
            if has_rtl and bidi.has_rtl(line):
                self._read_rtl(line, start)
            else:
                self._read_line(line, start)

    def _read_line(self, text: str, start: int) -> None:
        commands, font = count_rects(self._page, start, len(text)), self._read_font(start)
        # The ends of words are also enough for a table's row whose cells take one command each.
        if "  " not in text and (commands == 1 or self._was_row):
            line = self._measure(text.replace(" ", " \n").split("\n"), start, commands, True)
            if commands == 1 or _count_cells(line, font) == commands:
                self._cut(line, font)
                return
        line = self._measure(LETTER.findall(text), start, commands, False)
        self._cut(line, font)
        self._was_row = 1 < commands < len(text) / 3 and commands == _count_cells(line, font)

    def _measure(self, atoms: list[str], start: int, commands: int, are_words: bool) -> Line:
        *firsts, end = accumulate(map(len, atoms), initial=start)
        boxes = self._read_boxes(firsts)
        ends = (
            self._read_boxes([*[first - 2 for first in firsts[1:]], end - 1])
            if are_words
            else boxes
        )
        lefts, rights = self._pick_side(boxes, 0), self._pick_side(ends, 2)
        if commands == 1:
            return Line(atoms, firsts, lefts, [], rights, [])
        return Line(
            atoms, firsts, lefts, self._pick_side(boxes, 1), rights, self._pick_side(boxes, 3)
        )

    def _read_rtl(self, text: str, start: int) -> None:
        """Reads a right-to-left line as it is seen, undoing PDFium's own reordering."""
        places = [index for index, letter in enumerate(text, start) if letter != " "]
        boxes, font = self._read_boxes(places), self._read_font(start)
        sides = (self._pick_side(boxes, side) for side in range(4))
        line = bidi.order_as_seen(Line(list(text.replace(" ", "")), places, *sides), font[1])
        self._cut(line, self._read_font(line.indices[0]))

    def _cut(self, line: Line, first_font: Font) -> None:
        atoms, indices, lefts, tops, rights, bottoms = line
        _, size, is_askew = first_font
        gaps, widest = list(map(sub, lefts[1:], rights)), _find_widest_space(first_font)
        if not gaps or (not tops and (is_askew or max(gaps) < widest)):
            self._add(Run(atoms, lefts, rights, first_font[0], size, indices[0]), is_askew)
            return
        cuts = map(gt, gaps, repeat(widest))
        if min(gaps) < -widest:  # It steps back, unless these letters share one glyph.
            cuts = map(or_, cuts, map(gt, map(sub, lefts, lefts[1:]), repeat(widest)))
        is_level = not tops or tops.count(tops[0]) == bottoms.count(bottoms[0]) == len(tops)
        if not (is_level or self._is_vertical):
            # A tall letter moves one edge of its box. Another baseline or size moves both.
            moves = map(and_, map(ne, tops, tops[1:]), map(ne, bottoms, bottoms[1:]))
            cuts = map(or_, cuts, moves)
        for a, b in pairwise([0, *compress(count(1), cuts), len(atoms)]):
            is_alike = is_level or (tops[a] == tops[0] and bottoms[a] == bottoms[0])
            y, size, is_askew = first_font if is_alike else self._read_font(indices[a])
            self._add(Run(atoms[a:b], lefts[a:b], rights[a:b], y, size, indices[a]), is_askew)

    def _add(self, run: Run, is_askew: bool) -> None:
        left, bottom, right, top = self.visible
        lefts, rights = run.lefts, run.rights
        if not bottom - run.size < run.y < top:
            return
        if rights[0] < left or lefts[-1] > right:
            run = run.cut(sum(x < left for x in rights), sum(x < right for x in lefts))
            if not run.atoms:
                return
        (self.askew if is_askew else self.runs).append(run)
        if is_unmapped(self._page, run.order):
            self.unmapped.append(run)

    def _read_font(self, index: int) -> Font:
        page, turn = self._page, self.turn
        get_origin(page, index, *_origin_outputs)
        get_matrix(page, index, _matrix)
        get_box(page, index, _boxes)
        a, b, c, d = _matrix[:4]
        left, top, right, bottom = _box_values[:4]
        y, height = _origin[1], top - bottom
        if turn:
            if self._is_vertical:
                return (left + right) / 2, max(right - left, height, 1), False
            a, b = turn_box((a, b, a, b), turn)[:2]
            y = turn_box((_origin[0], y, _origin[0], y), turn)[1]
            height = right - left if turn % 2 else height
        size = abs(get_size(page, index)) * math.hypot(c, d)
        if not height / 5 < size < 5 * height:  # A Type 3 font may have any scale.
            size = max(height, min(size, 12), 1)
        return y, size, abs(b) > 0.1 * abs(a)

    def _read_boxes(self, indices: Sequence[int]) -> list[float]:
        """Reads the left, top, right and bottom of each character, on the page as it is stored."""
        if len(indices) > BATCH:
            batches = (indices[at : at + BATCH] for at in range(0, len(indices), BATCH))
            return [value for batch in batches for value in self._read_boxes(batch)]
        sum(map(get_box, repeat(self._page), indices, _box_outputs))  # The quickest loop.
        return _box_values[: 4 * len(indices)].tolist()  # type: ignore[return-value]

    def _pick_side(self, boxes: list[float], side: int) -> list[float]:
        """Picks one of the four sides of each box, on the upright page."""
        values = boxes[(side - self.turn) % 4 :: 4]
        return [-value for value in values] if self.turn > 1 else values

    def _find_direction(self) -> tuple[int, bool]:
        """Finds the quarter turns at which most text runs, and whether it is upright in columns."""
        votes: Counter[tuple[int, bool]] = Counter()
        for index in range(0, len(self.text), len(self.text) // SAMPLES + 1):
            while index < len(self.text) - 1 and self.text[index].isspace():
                index += 1
            get_matrix(self._page, index, _matrix)
            sign = math.copysign(1, get_size(self._page, index))
            turn = round(math.atan2(sign * _matrix[1], sign * _matrix[0]) / (math.pi / 2)) % 4
            is_vertical = not turn and self._is_above_next(index)
            votes[3 if is_vertical else turn, is_vertical] += 1
        return votes.most_common(1)[0][0] if votes else (0, False)

    def _is_above_next(self, index: int) -> bool:
        ahead = self.text[index + 1 : index + 4]
        if self.text[index] < FIRST_IDEOGRAPH or ahead.lstrip() < FIRST_IDEOGRAPH:
            return False
        following = index + 1 + len(ahead) - len(ahead.lstrip())
        left, top, right, bottom, next_left, next_top, _, _ = self._read_boxes([index, following])
        size = max(right - left, top - bottom)
        return abs(next_left - left) < size / 2 < top - next_top < 1.3 * size


def _find_widest_space(font: Font) -> float:
    """Finds the widest gap that is still a space. A line's first letter may be much larger."""
    return 0.9 * GAP * min(font[1], 12)


def _count_cells(line: Line, font: Font) -> int:
    return 1 + sum(map(gt, map(sub, line.lefts[1:], line.rights), repeat(_find_widest_space(font))))


def _read_text(textpage: Any, page: Any) -> str:
    """Reads one character for each of PDFium's indices. Its own text may have more, or fewer."""
    length = max(0, textpage.count_chars())
    buffer = (ctypes.c_ushort * (2 * length + 1))()
    written = raw.FPDFText_GetText(textpage, 0, length, buffer) if length else 1
    text = bytes(buffer)[: 2 * written - 2].decode("utf-16-le", "surrogatepass")
    if len(text) != length or written - 1 != length:
        codes = map(get_code, repeat(page), range(length))
        text = "".join([chr(code) if code <= 0x10FFFF else "\0" for code in codes])
    return text.replace("\ufffe", HYPHEN)
