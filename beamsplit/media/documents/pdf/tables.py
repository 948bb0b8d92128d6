"""Writes phrases that line up as a Markdown table, in which an empty cell keeps its place."""

import math
import re
from collections.abc import Iterator
from itertools import accumulate, pairwise

from beamsplit.media.documents.pdf import bidi
from beamsplit.media.documents.pdf.columns import (
    HEADER_ROWS,
    Band,
    Column,
    find_columns,
    is_figure,
    is_heading,
    split_tight_cells,
)
from beamsplit.media.documents.pdf.graphics import RuledLines
from beamsplit.media.documents.pdf.runs import (
    BY_ORDER,
    Phrase,
    group_lines,
    split_phrase,
    write_lines,
    write_phrase,
)

Cells = list[Band | None]
LIST_MARKER = re.compile(r"(?:[^\w\s]|o|\d+(?:\.\d+)*[.)]|[(\[]?(?:\d+|[a-zA-Z]|[ivx]+)[.)\]]) ?")
# How many of a table's first rows are kept, to recognise the rest of it by.
KEPT_ROWS = 8
# In characters. A longer line that stands alone is prose.
SHORT_LINE = 24
# In ems, between baselines. Rows are seldom further apart than the first, and never the second.
WIDE_STEP, WIDEST_STEP = 3, 8
# In ems. It is a little more than a typewriter's space.
HEADING_GAP = 0.65


class Tables:
    """Remembers the last table, whose columns may go on after a heading or on the next page."""

    def __init__(self) -> None:
        self._last_rows: list[Band] = []
        self._last_width = 0

    def write(self, bands: list[Band], rules: RuledLines, is_rtl: bool) -> str:
        walls = sorted((left + right) / 2 for left, _, right, _ in rules.vertical)
        sections = _split_sections(bands, is_rtl)
        return "\n".join(self._write(rows, walls, is_rtl) for rows in sections)

    def _write(self, rows: list[Band], walls: list[float], is_rtl: bool) -> str:
        phrases = [phrase for row in rows for phrase in row]
        if len(phrases) == len(rows):
            return write_lines(phrases, is_rtl)
        rows = split_tight_cells(rows)
        columns, skipped = find_columns(rows, walls)[0], 0
        goes_on = len(columns) == self._last_width and not all(map(is_heading, rows[0]))
        goes_on = goes_on and self._lines_up(rows[0])
        if len(columns) < self._last_width and self._lines_up(phrases):
            joint, spanning = find_columns(self._last_rows + rows, walls)
            if len(joint) == self._last_width and max(spanning, default=-1) < len(self._last_rows):
                columns, skipped, goes_on = joint, len(self._last_rows), True
        if bidi.is_mostly_rtl("".join([phrase.text for phrase in phrases])):
            columns.reverse()
        if not goes_on:
            if len(rows) < 2 or len(columns) < 2 or _is_list(columns) or _is_nested_list(rows):
                return write_lines(phrases, is_rtl)
            self._last_rows, self._last_width = rows[:KEPT_ROWS], len(columns)
        grid = [[c.cells.get(row + skipped) for c in columns] for row in range(len(rows))]
        lines = [
            f"| {' | '.join([_write_cell(cell, is_rtl) if cell else '' for cell in row])} |"
            for row in _join_wrapped(grid, rows)
        ]
        if not goes_on:
            lines.insert(1, "|" + " --- |" * len(columns))
        return "\n".join(lines)

    def _lines_up(self, phrases: list[Phrase]) -> bool:
        strays = _find_strays(phrases, self._last_rows)
        # Figures may be the first in a column whose header is aligned in another way.
        return 2 * len(strays) < len(phrases) and all(is_figure(phrase.text) for phrase in strays)


def _write_cell(cell: list[Phrase], is_rtl: bool) -> str:
    text = write_phrase(cell[0])
    if len(cell) > 1 or not text.isascii():
        text = write_lines(cell, is_rtl, " ")
    return text.replace("|", r"\|").replace("\n", " ")


def _is_list(columns: list[Column]) -> bool:
    markers = (phrase.text for cell in columns[0].cells.values() for phrase in cell)
    return len(columns) == 2 and all(map(LIST_MARKER.fullmatch, markers))


def _is_nested_list(rows: list[Band]) -> bool:
    items = [row for row in rows if len(row) > 1]
    if not all(len(row) == 2 and LIST_MARKER.fullmatch(row[0].text) for row in items):
        return False
    indents = [row[0].left for row in items]
    return max(indents) - min(indents) > items[0][0].size


def _find_anchors(phrase: Phrase) -> tuple[int, int, int]:
    """Gives its left, right and middle, rounded. No two kinds of anchor share a number."""
    left, right = phrase.left, phrase.right
    return 3 * round(left / 2), 3 * round(right / 2) + 1, 3 * round((left + right) / 4) + 2


def _find_strays(phrases: list[Phrase], rows: list[Band]) -> list[Phrase]:
    """Finds the phrases that start, end and are centred where none in `rows` is."""
    known = {anchor for row in rows for phrase in row for anchor in _find_anchors(phrase)}
    return [phrase for phrase in phrases if known.isdisjoint(_find_anchors(phrase))]


def _split_sections(bands: list[Band], is_rtl: bool) -> Iterator[list[Band]]:
    """Splits rows into tables. One ends at prose, or where other columns follow some space."""
    steps = [above[-1].y - below[0].y for above, below in pairwise(bands)]
    rows: list[Band] = []
    full: Band = []
    least_step = math.inf
    for band, step in zip(bands, [0, *steps], strict=True):
        row = [phrase for line in group_lines(band) for phrase in line]
        if len(rows) < HEADER_ROWS:
            row = [part for phrase in row for part in _split_headings(phrase)]
        is_spaced = step > min(1.3 * least_step, WIDE_STEP * row[0].size)
        if rows and (step > WIDEST_STEP * row[0].size or _ends_table(rows, full, row, is_spaced)):
            yield from _trim(rows, is_rtl)
            rows, least_step = [], math.inf
        least_step = min(least_step, step) if rows else least_step
        full = row if len(row) > 1 else full
        rows.append(row)
    yield from _trim(rows, is_rtl)


def _split_headings(phrase: Phrase) -> list[Phrase]:
    """Splits headings that were read as one, since they lie closer than their figures do."""
    if len(phrase.text) <= SHORT_LINE:
        lefts = [left for run in phrase.runs for left in run.lefts]
        rights = [right for run in phrase.runs for right in run.rights]
        for left, right in zip(lefts[1:], rights, strict=False):
            if left - right > HEADING_GAP * phrase.size:
                before, *after = split_phrase(phrase, left, left + 1)
                return [before, *(part for each in after for part in _split_headings(each))]
    return [phrase]


def _ends_table(rows: list[Band], full: Band, row: Band, is_spaced: bool) -> bool:
    """Whether the table ends here. `full` is the last of `rows` that has several cells."""
    first = row[0]
    if len(row) > 1:
        if not (is_spaced or len(rows[-1]) == 1):
            return False
        strays = sum(map(is_heading, _find_strays(row, rows[-KEPT_ROWS:])))
        # A header, of a few rows, need not be aligned as its cells are.
        is_far = rows[-1][-1].y - first.y > WIDE_STEP * first.size
        above = [each for each in rows[-KEPT_ROWS:] if len(each) > 1]
        has_body = len(above) >= HEADER_ROWS or not all(map(is_heading, full))
        return 2 * strays >= len(row) and (has_body or is_far)
    if len(first.text) > SHORT_LINE and len(full) > 1:
        return any(first.left < a.right and b.left < first.right for a, b in pairwise(full))
    is_at_margin = bool(full) and first.left < min(phrase.right for phrase in full)
    return is_spaced and is_at_margin and not is_figure(first.text)


def _trim(rows: list[Band], is_rtl: bool) -> list[list[Band]]:
    """Splits off the lines above and below a table that belong to none of its columns."""
    full = [at for at, row in enumerate(rows) if len(row) > 1]
    if not full:
        return [rows]
    start, end = full[0], full[-1] + 1
    last, margin = rows[end - 1], rows[start][-is_rtl]

    def is_cell(phrase: Phrase) -> bool:
        is_inside = phrase.right < margin.left if is_rtl else phrase.left > margin.right
        return is_inside and len(phrase.text) <= SHORT_LINE

    while start and is_cell(above := rows[start - 1][0]):
        if above.y - rows[start][0].y > 2 * above.size:
            break
        start -= 1
    # The later lines of a cell are drawn before the cells beside it, or straight after its first.
    while end < len(rows):
        phrase = rows[end][0]
        is_wrapped = phrase.order < max(map(BY_ORDER, last)) or not _find_strays(
            [phrase], [last[1:]]
        )
        if not (is_cell(phrase) or is_figure(phrase.text) or (is_wrapped and not is_rtl)):
            break
        end += 1
    return [part for part in (rows[:start], rows[start:end], rows[end:]) if part]


def _join_wrapped(grid: list[Cells], rows: list[Band]) -> Iterator[Cells]:
    """Joins the lines of cells that wrap. A page draws all of one row before any of the next."""
    lasts = list(accumulate([max(map(BY_ORDER, row)) for row in rows], max))
    firsts = list(accumulate([min(map(BY_ORDER, row)) for row in reversed(rows)], min))[::-1]
    # The later lines of the last cell are drawn last, so only their small letter tells.
    starts = [
        at
        for at, row in enumerate(rows)
        if not at
        or (lasts[at - 1] < firsts[at] and not (len(row) == 1 and row[0].text[0].islower()))
    ]
    for start, end in pairwise([*starts, len(rows)]):
        lines = grid[start:end]
        if len(lines) > 1 and len(starts) > 1:
            cells = [
                [p for part in parts for p in part or ()] for parts in zip(*lines, strict=True)
            ]
            if any(len(cell) == 1 for cell in cells) and all(map(_is_one_text, cells)):
                lines = [[cell or None for cell in cells]]
        yield from lines


def _is_one_text(cell: Band) -> bool:
    are_near = all(above.y - below.y < 1.5 * below.size for above, below in pairwise(cell))
    return are_near and sum(is_figure(phrase.text) for phrase in cell) < 2
