"""Finds the columns of a table's rows, from how their phrases overlap."""

import re
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterator
from itertools import pairwise
from operator import itemgetter

from msgspec import Struct

from beamsplit.media.documents.pdf.runs import (
    BY_LEFT,
    BY_RIGHT,
    Phrase,
    split_phrase,
)

Band = list[Phrase]
"""Phrases whose heights overlap."""
FIGURE = re.compile(r"\W{0,3}\d[\d\W]*(?:[A-Z]{2,3} ?)?")
FIGURE_THEN_WORD = re.compile(r"\d\W* \S")
SIGN = re.compile("[$%£¥€] ?")
YEAR = re.compile(r"(?:19|20)\d\d ?")
HEADER_ROWS = 3
# In points. Cells with no padding may overlap by this much.
TOUCH = 0.75


class Column(Struct, gc=False):
    left: float
    right: float
    cells: dict[int, list[Phrase]]
    """By row."""


def is_figure(text: str) -> bool:
    return FIGURE.fullmatch(text) is not None


def is_heading(phrase: Phrase) -> bool:
    return not is_figure(phrase.text) or YEAR.fullmatch(phrase.text) is not None


def split_tight_cells(rows: list[Band]) -> list[Band]:
    """Splits a phrase in which a figure at the right of its cell almost touches the next cell."""
    if not any(" " in phrase.text[:-1] for row in rows for phrase in row):
        return rows
    starts = Counter([round(phrase.left * 10) / 10 for row in rows for phrase in row])
    edges, most = sorted(starts), max(2, len(rows) / 3)
    common = [edge for edge in edges if starts[edge] > most]

    # The sign of "9 €" stays with its figure, unless such signs start the cells of a column.
    sign_starts = {round(p.left * 10) / 10 for row in rows for p in row if SIGN.match(p.text)}

    def split_cells(phrase: Phrase) -> list[Phrase]:
        likely = edges if FIGURE_THEN_WORD.search(phrase.text) else common
        low = bisect_right(likely, phrase.left + phrase.size / 2)
        for edge in likely[low : bisect_left(likely, phrase.right - phrase.size / 3, low)]:
            before, *after = split_phrase(phrase, edge - 0.15, edge + 0.15)
            if not after or (SIGN.fullmatch(after[0].text) and edge not in sign_starts):
                continue
            if starts[edge] > most or is_figure(before.text.split()[-1]):
                return [before, *split_cells(after[0]), *after[1:]]
        return [phrase]

    return [
        [new for p in row for new in (split_cells(p) if " " in p.text[:-1] else (p,))]
        for row in rows
    ]


def find_columns(rows: list[Band], walls: list[float]) -> tuple[list[Column], list[int]]:
    """Finds the columns, and the rows in which a phrase spans several. It goes in the first.

    Narrow phrases are placed first, so that a wide one cannot join two columns into one.
    """
    if columns := _find_full_columns(rows):
        return columns, []
    lefts: list[float] = []
    spanning = []
    placed = [(p.right - p.left, number, p) for number, row in enumerate(rows) for p in row]
    placed.sort(key=itemgetter(0))
    if over_several := set(map(id, _find_group_headings(rows))):
        placed.sort(key=lambda each: id(each[2]) in over_several)
    for _, number, phrase in placed:
        left, right = phrase.left + TOUCH, phrase.right - TOUCH
        right = right if right > left else left
        start = end = bisect_right(lefts, right)
        while start and columns[start - 1].right >= left:
            start -= 1
        if start == end:
            columns.insert(start, Column(left, right, {number: [phrase]}))
            lefts.insert(start, left)
            continue
        while end > start + 1 and _can_merge(columns[start], columns[start + 1], phrase):
            _merge(columns[start], columns.pop(start + 1))
            del lefts[start + 1]
            end -= 1
        column = columns[start]
        column.cells.setdefault(number, []).append(phrase)
        if end > start + 1:
            spanning.append(number)
        elif left < column.left or right > column.right:
            lefts[start] = column.left = min(left, column.left)
            column.right = max(right, column.right)
    _attach_headers(columns, walls)
    return columns, spanning


def _find_group_headings(rows: list[Band]) -> Iterator[Phrase]:
    """Finds the headings that lie over two others. However narrow, they are placed last."""
    for row, below in pairwise(rows[:HEADER_ROWS]):
        for phrase in row:
            left, right = phrase.left + TOUCH, phrase.right - TOUCH
            if sum(each.left < right and left < each.right for each in below) > 1:
                yield phrase


def _find_full_columns(rows: list[Band]) -> list[Column]:
    """Finds the columns quickly if no cell is empty or spans several. Otherwise it finds none."""
    if len(set(map(len, rows))) > 1:
        return []
    columns = [
        Column(
            min(map(BY_LEFT, cells)), max(map(BY_RIGHT, cells)), dict(enumerate([c] for c in cells))
        )
        for cells in zip(*rows, strict=True)
    ]
    return columns if all(a.right < b.left for a, b in pairwise(columns)) else []


def _can_merge(a: Column, b: Column, over: Phrase) -> bool:
    """Whether two columns are one, as a phrase over both a header and its cells shows."""
    return _is_one_column(a, b) or (b.left - a.right < over.size and _share_no_row(a, b))


def _share_no_row(a: Column, b: Column) -> bool:
    return a.cells.keys().isdisjoint(b.cells)


def _is_header(header: Column, body: Column) -> bool:
    """Whether one column holds only a heading, which the other lacks."""
    return max(header.cells) < HEADER_ROWS and _is_heading_above(header, body)


def _is_heading_above(headed: Column, body: Column) -> bool:
    """Whether one column starts with a heading above the other, and they share no row."""
    first = min(headed.cells)
    return (
        is_heading(headed.cells[first][0])
        and first < min(HEADER_ROWS, *body.cells)
        and _share_no_row(headed, body)
    )


def _holds_own_figures(a: Column, b: Column) -> bool:
    return _is_heading_above(a, b) and is_figure(next(iter(b.cells.values()))[0].text)


def _is_one_column(a: Column, b: Column) -> bool:
    return _is_header(a, b) or _is_header(b, a)


def _attach_headers(columns: list[Column], walls: list[float]) -> None:
    """Joins each header to its cells, which need not lie under it. Figures are joined first."""
    for belong_together in (_holds_own_figures, _is_one_column):
        kept = columns[:1]
        for column in columns[1:]:
            is_walled = bisect_left(walls, kept[-1].right) < bisect_right(walls, column.left)
            if not is_walled and belong_together(kept[-1], column):
                _merge(kept[-1], column)
            else:
                kept.append(column)
        columns[:] = kept


def _merge(a: Column, b: Column) -> None:
    a.right = b.right
    for number, cell in b.cells.items():
        a.cells.setdefault(number, []).extend(cell)
