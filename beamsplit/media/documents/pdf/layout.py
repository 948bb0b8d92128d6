"""Finds a page's reading order from where its phrases lie: lines, columns of prose and tables."""

import math
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import groupby, pairwise

from beamsplit.media.documents.pdf import bidi
from beamsplit.media.documents.pdf.columns import Band, is_figure
from beamsplit.media.documents.pdf.graphics import RuledLines
from beamsplit.media.documents.pdf.runs import BY_ORDER, BY_Y, GAP, Phrase, write_lines
from beamsplit.media.documents.pdf.tables import Tables

Span = tuple[float, float]

# The height of a line's letters, in ems.
ASCENT = 0.7
# A running footer lies at least this many ems below the text.
FOOTER_GAP = 2.5
# A cell seldom has more lines than this.
CELL_LINES = 8
MOST_GUTTERS = 6
WIDE_LETTERS = re.compile("[^\0-\u0dff\u1e00-\u2dff]{10}")


class Layout:
    """One page's layout. `tables` lasts for the whole file, since a table may span pages."""

    def __init__(self, tables: Tables, rules: RuledLines, is_rtl: bool) -> None:
        self._tables, self._rules, self._is_rtl = tables, rules, is_rtl
        self._drawn_in_order: list[bool] = []
        """For each pair of columns, whether the page drew them as they are read."""

    def write(self, phrases: Sequence[Phrase]) -> str:
        blocks = list(self._list_blocks(phrases))
        # One line that sticks out cuts both columns in two. The order of drawing joins them again.
        if len(self._drawn_in_order) > 1 and all(self._drawn_in_order):
            blocks.sort(key=lambda block: block[0])
        return "\n".join(text for _, text in blocks)

    def _list_blocks(self, phrases: Sequence[Phrase]) -> Iterator[tuple[int, str]]:
        """Yields each block's text, with when the page began to draw it."""
        for bands, cover in _find_regions(_group_bands(phrases)):
            region = [phrase for band in bands for phrase in band]
            order = min(map(BY_ORDER, region))
            if len(cover) == 1:
                yield order, write_lines(region, self._is_rtl)
            elif len(region) > 3 and (parts := self._split_columns(region, cover)):
                for part in parts:
                    yield from self._list_blocks(part)
            else:
                yield order, self._tables.write(bands, self._rules, self._is_rtl)

    def _split_columns(self, region: list[Phrase], cover: list[Span]) -> list[list[Phrase]]:
        """Splits a region into what lies above two columns, each column, and what lies below.

        A table is not split."""
        drawn = sorted(region, key=BY_ORDER)
        has_prose = sum([len(phrase.text) > 9 for phrase in region]) > len(region) / 4
        if not has_prose and len(cover) > MOST_GUTTERS:
            return []
        for edge in _find_likely_gutters(drawn, cover, has_prose):
            turns = _split_stretches(drawn, edge)
            first, second = max(pairwise(turns), key=lambda pair: _count_letters(pair[0] + pair[1]))
            # Two cells of one row are drawn in turn too, but they are a small part of a table.
            is_long = min(sum(map(_is_prose, side)) for side in (first, second)) > CELL_LINES
            in_turn = is_long or 2 * _count_letters(first + second) > _count_letters(region)
            if not (in_turn := in_turn and _are_columns(first, second, len(cover))):
                first = [phrase for turn in turns[::2] for phrase in turn]
                second = [phrase for turn in turns[1::2] for phrase in turn]
                if not (has_prose and self._are_interleaved(first, second, len(turns), edge)):
                    continue
            is_rtl = bidi.is_mostly_rtl("".join(phrase.text for phrase in first + second))
            is_in_order = (first[0].left < edge) != is_rtl
            self._drawn_in_order.append(in_turn and is_in_order)
            return _arrange(region, *((first, second) if is_in_order else (second, first)))
        return []

    def _are_interleaved(self, a: list[Phrase], b: list[Phrase], turns: int, edge: float) -> bool:
        """Whether these are columns of prose that the page draws line by line, across both."""
        if min(len(a), len(b)) < 2 or any(sum(map(_is_prose, s)) < 0.6 * len(s) for s in (a, b)):
            return False
        narrow, wide = sorted(max(phrase.right - phrase.left for phrase in s) for s in (a, b))
        top, bottom = max(map(BY_Y, a + b)), min(map(BY_Y, a + b))
        rules = sum(
            left < edge - 1 < right + 9 and bottom < y < top
            for left, y, right, _ in self._rules.horizontal
        )
        is_by_cells = turns < min(len(a), len(b)) * 1.3
        has_header = not (_is_prose(max(a, key=BY_Y)) or _is_prose(max(b, key=BY_Y)))
        flows = sum(phrase.text[0].islower() for phrase in a + b) > len(a + b) / 4
        return narrow > 0.6 * wide and rules < 2 and not is_by_cells and (flows or not has_header)


def _group_bands(phrases: Sequence[Phrase]) -> list[Band]:
    """Groups the phrases whose heights overlap, from the top down."""
    bands: list[Band] = []
    floor = 0.0
    for phrase in sorted(phrases, key=lambda each: -each.y - ASCENT * each.size):
        if bands and phrase.y + ASCENT * phrase.size > floor:
            bands[-1].append(phrase)
            floor = floor if floor < phrase.y else phrase.y
        else:
            bands.append([phrase])
            floor = phrase.y
    return bands


def _find_regions(bands: list[Band]) -> Iterator[tuple[list[Band], list[Span]]]:
    """Yields stretches of bands, each with the spans that its text covers between gutters."""
    region: list[Band] = []
    cover: list[Span] = []
    for band in bands:
        if len(cover) > 1 and len(wider := _widen(cover, band)) > 1:
            cover = wider
        else:
            own = _widen([], band) if len(band) > 1 else [(band[0].left, band[0].right)]
            if region and (len(cover) > 1 or len(own) > 1):
                taken = [band]
                while region and len(own) > 1 and _leads(region[-1], taken, own, len(cover) > 1):
                    own = _widen(own, region[-1])
                    taken.append(region.pop())
                if len(taken) > 1 and len(cover) > 1:
                    cover = reduce(_widen, region, [])
                if region:
                    yield region, cover
                region = taken[:0:-1]
            cover = own
        region.append(band)
    if region:
        yield region, cover


def _leads(above: Band, below: list[Band], cover: list[Span], has_region: bool) -> bool:
    """Whether a band belongs to the columns below it. One may start higher than the rest."""
    nearest = below[-1][0]
    if above[-1].y - nearest.y > 3 * nearest.size or len(_widen(cover, above)) < len(cover):
        return False
    is_drawn_with = max(map(BY_ORDER, above)) > min(map(BY_ORDER, below[0]))
    return is_drawn_with or above[0].left > cover[0][1] or (has_region and len(above) > 1)


def _widen(cover: list[Span], band: Band) -> list[Span]:
    spans = list(cover)
    is_tight = len(band) > 1 and any(phrase.runs[0].opens_cell for phrase in band)
    for phrase in band:
        left, right = phrase.left, phrase.right
        start = end = bisect_right(spans, (left, math.inf))
        if start and right <= spans[start - 1][1]:
            continue
        least = 0 if is_tight else 0.9 * GAP * phrase.size
        if start and left - spans[start - 1][1] < least:
            start -= 1
            left = spans[start][0]
        while end < len(spans) and spans[end][0] - right < least:
            right = max(right, spans[end][1])
            end += 1
        spans[start:end] = [(left, right)]
    return spans


def _split_stretches(drawn: list[Phrase], edge: float) -> list[list[Phrase]]:
    """Splits out the stretches that the page draws on one side of a gutter before it crosses
    over."""
    return [list(turn) for _, turn in groupby(drawn, lambda phrase: phrase.left < edge)]


def _find_likely_gutters(drawn: list[Phrase], cover: list[Span], has_prose: bool) -> list[float]:
    """Finds the right edges of the gutters that may part columns, those crossed least often
    first."""
    edges = [left for left, _ in cover[1:]]
    if len(edges) == 1:
        return edges
    sides = [bisect_right(edges, phrase.left) for phrase in drawn]
    crossings = [0] * len(edges)
    for before, after in pairwise(side for side, _ in groupby(sides)):
        for gutter in range(after, before):
            crossings[gutter] += 1
    ranked = sorted(zip(crossings, edges, strict=True))
    return [edge for crossed, edge in ranked[:MOST_GUTTERS] if has_prose or crossed < 3]


def _are_columns(first: list[Phrase], second: list[Phrase], spans: int) -> bool:
    """Whether two sides that were drawn one after the other are also read that way."""
    if second[0].y < first[-1].y + first[-1].size / 2:
        return False
    sides = (first, second)
    in_prose = [sum(len(p.text) * (2 * _is_prose(p) - 1) for p in side) > 0 for side in sides]
    if all(in_prose):
        return True
    fewer, more = sorted(sides, key=len)
    levels = {round(phrase.y / 2) + step for phrase in more for step in (-1, 0, 1)}
    if sum(round(phrase.y / 2) in levels for phrase in fewer) < 0.7 * len(fewer):
        return len(fewer) > 2
    # Rows that line up are a table or a form, if they hold figures or labels.
    tabular = (sum(is_figure(p.text) or p.text.endswith(":") for p in s) / len(s) for s in sides)
    return spans == 2 and len(fewer) > 1 and max(tabular) < 0.3


def _count_letters(phrases: list[Phrase]) -> int:
    return sum([len(phrase.text) for phrase in phrases])


def _is_prose(phrase: Phrase) -> bool:
    """Whether the text reads as prose. Chinese, Japanese and Thai have no spaces to count."""
    text = phrase.text
    return (len(text) > 17 and text.count(" ") > 2) or WIDE_LETTERS.search(text) is not None


def _arrange(region: list[Phrase], first: list[Phrase], second: list[Phrase]) -> list[list[Phrase]]:
    lowest, *higher = sorted(first + second, key=BY_Y)
    floor = next((phrase.y for phrase in higher if phrase.y > lowest.y + 1), lowest.y)
    is_footer = floor - lowest.y > FOOTER_GAP * lowest.size and not _is_prose(lowest)
    columns = [[p for p in side if p.y >= floor or not is_footer] for side in (first, second)]
    taken, middle = {id(p) for side in columns for p in side}, (higher[-1].y + floor) / 2
    others = [phrase for phrase in region if id(phrase) not in taken]
    return [[p for p in others if p.y > middle], *columns, [p for p in others if p.y <= middle]]
