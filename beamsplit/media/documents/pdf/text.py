"""The text that a page shows, in the order in which it is read."""

import re
from collections.abc import Sequence

from beamsplit.media.documents import notation
from beamsplit.media.documents.pdf import bidi
from beamsplit.media.documents.pdf.calls import Box, turn_box
from beamsplit.media.documents.pdf.graphics import RuledLines
from beamsplit.media.documents.pdf.layout import Layout
from beamsplit.media.documents.pdf.letters import HYPHEN, Letters
from beamsplit.media.documents.pdf.runs import Run, join_runs, split_at_walls, strike_through
from beamsplit.media.documents.pdf.tables import Tables

UNREADABLE = "\ufffd"
# Control codes and private codes, which some fonts give in place of their letters.
NOT_LETTERS = re.compile("[\x00\x01\x03-\x08\x0b\x0c\x0e-\x1f\x80-\x9f\ue000-\uf8ff\ufffd]")
# TeX's bitmap fonts name no letters, but have them at their ASCII codes, and ligatures at these.
TEX_LIGATURES = str.maketrans({11: "ff", 12: "fi", 14: "ffi", 15: "ffl", 27: "ff", 28: "fi"})
# A page is unread if this share of its text's area is junk. Formulas often have a little.
MOST_JUNK = 0.25
FIELD_SIZE = 10
LAST = 2**31


def blot_junk(letters: Letters) -> float:
    """Replaces what cannot be read with U+FFFD. Returns the share of the text's area that was."""
    runs, junk = letters.runs + letters.askew, list(letters.unmapped)
    codes = "".join(run.text for run in junk).replace(" ", "")
    # A glyph's number in its font is seldom the code of a small letter, unless it is that letter.
    if codes and len(re.findall("[a-z]", codes)) > len(re.findall("[A-Z]|[^ -~]", codes)):
        for run in junk:
            run.atoms = [atom.translate(TEX_LIGATURES) for atom in run.atoms]
        junk = []
    _blot(junk)
    if not (junk or NOT_LETTERS.search(letters.text)):
        return 0
    for run in runs:
        if NOT_LETTERS.search(run.text):
            run.atoms = [NOT_LETTERS.sub(_replace_code, atom) for atom in run.atoms]
    if (share := _measure_junk(runs)) > MOST_JUNK:
        # A font that numbers its glyphs from 1 gives control codes, and then wrong letters.
        _blot([run for run in runs if UNREADABLE in run.text])
        return _measure_junk(runs)
    return share


def _blot(runs: list[Run]) -> None:
    for run in runs:
        run.atoms = [re.sub("[^ ]+", UNREADABLE, atom) for atom in run.atoms]


def _measure_junk(runs: list[Run]) -> float:
    lost = whole = 0.0
    for run in runs:
        area, text = abs(run.rights[-1] - run.lefts[0]) * run.size, run.text.replace(" ", "")
        lost += area * text.count(UNREADABLE) / (len(text) or 1)
        whole += area
    return lost / (whole or 1)


def _replace_code(match: re.Match[str]) -> str:
    return notation.SYMBOLS.get(match[0], UNREADABLE)


def write_page(
    letters: Letters, fields: Sequence[tuple[Box, str]], rules: RuledLines, tables: Tables
) -> str:
    runs = strike_through(letters.runs, rules.horizontal) if rules.horizontal else letters.runs
    headers, asides = _sort_askew(letters.askew)
    phrases = join_runs(runs)
    if rules.vertical:
        phrases = split_at_walls(phrases, rules.vertical)
    for run in headers + [
        _make_field_run(turn_box(box, letters.turn), text) for box, text in fields
    ]:
        phrases += join_runs([run])
    is_rtl = bidi.is_mostly_rtl(letters.text)
    text = Layout(tables, rules, is_rtl).write(phrases)
    text = "\n".join([text, *(bidi.to_reading_order(aside, is_rtl) for aside in asides)])
    text = text.replace(f"{HYPHEN}\n", "-").replace(HYPHEN, "-")
    if not text.isascii():
        text = re.sub(f"{UNREADABLE}(?: ?{UNREADABLE})+", UNREADABLE, text)
        # PDFium gives the halves of a surrogate pair as two characters.
        text = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    return notation.spell_out(text).strip()


def _make_field_run(box: Box, text: str) -> Run:
    """Makes a field's run.

    It is put where the field is, so that it is read beside the label that is printed for it."""
    left, bottom, right, top = box
    y = max((bottom + top - 0.7 * FIELD_SIZE) / 2, top - 1.5 * FIELD_SIZE)
    inset = min((right - left) / 4, FIELD_SIZE / 2)
    # A value is stored in reading order, and the layout reverses what it takes to be as seen.
    seen = bidi.to_reading_order(text, bidi.is_mostly_rtl(text))
    return Run([f"{seen} "], [left + inset], [right - inset], y, FIELD_SIZE, LAST)


def _sort_askew(askew: list[Run]) -> tuple[list[Run], list[str]]:
    """Sorts out rotated texts.

    Those that stand side by side head a table's columns. Any others are read last."""
    whole: list[Run] = []
    end = -1
    for run in askew:
        if run.order == end:
            whole[-1].atoms[0] += run.text
        else:
            left, right = min(run.lefts), max(run.rights)
            whole.append(Run([run.text], [left], [right], run.y, run.size, run.order))
        end = run.order + len(run.text)
    levels = [round(run.y) for run in whole]
    shared = {level for level in set(levels) if levels.count(level) > 1}
    headers = [r for r in whole if round(r.y) in shared and r.rights[0] - r.lefts[0] < 2 * r.size]
    taken = set(map(id, headers))
    return headers, [run.text.rstrip() for run in whole if id(run) not in taken]
