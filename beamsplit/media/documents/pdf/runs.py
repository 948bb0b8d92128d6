"""Runs of text on an upright page, and how neighbouring runs are joined into phrases and lines."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from itertools import groupby
from operator import attrgetter

from msgspec import Struct, structs

from beamsplit.media.documents import notation
from beamsplit.media.documents.pdf import bidi
from beamsplit.media.documents.pdf.calls import Box

# Distances are in ems, so they are multiplied by the size of the font.
SPACE = 0.15
GAP = 0.8
"""Wider than any space between words: it parts two cells or columns."""
WIDE_GAP = 3
SAME_LINE = 0.5
BY_LEFT, BY_RIGHT, BY_ORDER, BY_Y = map(attrgetter, ("left", "right", "order", "y"))


class Run(Struct, gc=False):
    """Text of one size on one baseline, with no gap in it, from left to right."""

    atoms: list[str]
    """Its words, or its letters. Each ends with the space that follows it."""
    lefts: list[float]
    rights: list[float]
    y: float
    """Of the baseline. It grows up the page."""
    size: float
    order: int
    """It grows in the order in which the page draws its runs."""
    is_struck: bool = False
    opens_cell: bool = False
    """A rule parts it from the run before, however near that is."""

    @property
    def text(self) -> str:
        return "".join(self.atoms)

    def cut(self, start: int, end: int | None = None) -> "Run":
        span = slice(start, end)
        atoms, lefts, rights = self.atoms[span], self.lefts[span], self.rights[span]
        return structs.replace(self, atoms=atoms, lefts=lefts, rights=rights)


class Phrase(Struct, gc=False):
    """Runs that follow each other with no gap: a line of one column, or of one cell."""

    runs: list[Run]
    left: float
    right: float
    y: float
    size: float
    order: int
    text: str
    """From left to right, with no marks."""


def join_runs(runs: Iterable[Run]) -> list[Phrase]:
    phrases: list[Phrase] = []
    last = None
    for run in runs:
        left, right, size, text = run.lefts[0], run.rights[-1], run.size, "".join(run.atoms)
        if (
            last
            and not run.opens_cell
            and abs(left - last.right) < GAP * (size + last.size) / 2
            and abs(run.y - last.y) < 0.75 * max(size, last.size)
        ):
            # A phrase lies on the baseline of its largest text, unless that is one initial.
            if (size > last.size and len(text) > 1) or (len(last.text) == 1 and len(text) > 9):
                last.y, last.size = run.y, size
            last.runs.append(run)
            last.right, last.order = max(last.right, right), min(last.order, run.order)
            last.text += text
        else:
            phrases.append(last := Phrase([run], left, right, run.y, size, run.order, text))
    return phrases


def split_phrase(phrase: Phrase, start: float, end: float) -> list[Phrase]:
    """Splits a phrase at a word or letter that starts in this range, if a gap precedes it."""
    for number, run in enumerate(phrase.runs):
        if (at := bisect_left(run.lefts, start)) < len(run.lefts):
            before = [*phrase.runs[:number], *([run.cut(0, at)] if at else [])]
            left = run.lefts[at]
            if before and left < end and before[-1].rights[-1] < left - phrase.size / 10:
                opening = structs.replace(run.cut(at), opens_cell=True)
                return join_runs([*before, opening, *phrase.runs[number + 1 :]])
            break
    return [phrase]


def split_at_walls(phrases: list[Phrase], rules: Sequence[Box]) -> list[Phrase]:
    """Splits phrases at vertical rules.

    In a table with little padding, a rule may be all that separates two cells."""
    walls = sorted(((left + right) / 2, bottom, top) for left, bottom, right, top in rules)
    positions = [wall[0] for wall in walls]
    result = []
    for phrase in phrases:
        result.append(phrase)
        low = bisect_right(positions, phrase.left)
        if low == len(positions) or positions[low] >= phrase.right:
            continue
        for x, bottom, top in walls[low : bisect_left(positions, phrase.right, low)]:
            if bottom < phrase.y + phrase.size / 3 < top:
                result[-1:] = split_phrase(result[-1], x - 0.5, x + phrase.size)
    return result


def group_lines(phrases: Sequence[Phrase]) -> list[list[Phrase]]:
    """Groups phrases into lines, from the top down and from left to right.

    Phrases that turn out to touch become one."""
    lines: list[list[Phrase]] = []
    first = None
    for phrase in sorted(phrases, key=BY_Y, reverse=True):
        if first and (first.y == phrase.y or _share_line(first, phrase)):
            lines[-1].append(phrase)
        else:
            lines.append([first := phrase])
    return [line if len(line) == 1 else _join_line(line) for line in lines]


def _share_line(higher: Phrase, lower: Phrase) -> bool:
    """Whether two phrases are on one line.

    A mark lies on the line of its word, but the lines beside a large initial do not."""
    small, large = sorted((higher.size, lower.size))
    return higher.y - lower.y < SAME_LINE * min(large, 1.7 * small)


def _join_line(line: list[Phrase]) -> list[Phrase]:
    line.sort(key=BY_LEFT)
    last = line[0]
    for phrase in line[1:]:
        if phrase.left - last.right < GAP * phrase.size:
            return join_runs(run for each in line for run in each.runs)
        last = phrase
    return line


def write_lines(phrases: Sequence[Phrase], is_rtl: bool, separator: str = "\n") -> str:
    """Writes lines as text.

    `is_rtl` says whether the page as a whole is read from right to left."""
    lines = []
    for last, *others in group_lines(phrases):
        text = write_phrase(last)
        for phrase in others:
            is_apart = phrase.left - last.right > WIDE_GAP * phrase.size
            text += (" | " if is_apart else " ") + write_phrase(last := phrase)
        lines.append(bidi.to_reading_order(text, is_rtl))
    return separator.join(lines)


def write_phrase(phrase: Phrase) -> str:
    runs = phrase.runs
    if len(runs) == 1 and not runs[0].is_struck:
        return phrase.text.rstrip()
    texts = ["".join(run.atoms) for run in runs]
    for index, run in enumerate(runs[1:]):
        if run.lefts[0] - runs[index].rights[-1] > SPACE * phrase.size:
            texts[index] = texts[index].rstrip() + " "
    if all(run.y == phrase.y and not run.is_struck for run in runs):
        return "".join(texts).rstrip()
    written, y, size = "", phrase.y, phrase.size
    for index, (run, text) in enumerate(zip(runs, texts, strict=True)):
        rise, is_smaller = (run.y - y) / size, run.size < 0.9 * size
        touches = (index and written[-1:] != " ") or (text[-1] != " " and run is not runs[-1])
        # A word that stands alone may just be badly placed, as on a form or a scan.
        is_mark = (touches and run.size < 1.05 * size) or (is_smaller and len(text) < 9)
        if is_mark and not -0.05 < rise < 0.18 and (is_smaller or abs(rise) > 0.18):
            sign = notation.RAISED if rise > 0 else notation.LOWERED
            text = notation.mark(text, sign)
        elif abs(rise) < SAME_LINE and run.size < 2 * size:
            y, size = run.y, max(run.size, 0.9 * size)
        written += notation.mark(text, notation.STRUCK) if run.is_struck else text
    return written.rstrip()


def strike_through(runs: list[Run], rules: Sequence[Box]) -> list[Run]:
    """Flags the text that a horizontal rule crosses out, such as an old price."""
    levels = sorted({((bottom + top) / 2, left, right) for left, bottom, right, top in rules})
    crossed = []
    lengths: defaultdict[tuple[float, ...], float] = defaultdict(float)
    for position, run in enumerate(runs):
        low = bisect_left(levels, (run.y + 0.15 * run.size,))
        for rule in levels[low : bisect_left(levels, (run.y + 0.5 * run.size,), low)]:
            start = bisect_left(run.lefts, rule[1] - SPACE * run.size)
            end = bisect_left(run.rights, rule[2] + SPACE * run.size)
            if start < end:
                crossed.append((position, rule, range(start, end)))
                lengths[rule] += run.rights[end - 1] - run.lefts[start]
    struck: defaultdict[int, set[int]] = defaultdict(set)
    for position, rule, atoms in crossed:
        # A rule that goes on past the text belongs to a chart or a form.
        if lengths[rule] > 0.7 * (rule[2] - rule[1]):
            struck[position].update(atoms)
    result = list(runs)
    for position in sorted(struck, reverse=True):
        run, parts = runs[position], []
        for is_struck, group in groupby(range(len(run.atoms)), struck[position].__contains__):
            indices = list(group)
            part = run.cut(indices[0], indices[-1] + 1)
            parts.append(structs.replace(part, is_struck=is_struck))
        result[position : position + 1] = parts
    return result
