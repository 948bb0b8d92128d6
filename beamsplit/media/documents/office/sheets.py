"""Rewrites what anydoc would drop from an .xlsx file as plain text."""

import copy
import re
from collections.abc import Iterator

from beamsplit.media.documents import notation
from beamsplit.media.documents.office.package import (
    TRUE,
    Element,
    Gallery,
    Package,
    attribute,
    comment,
    find_all,
    has_words,
    make,
    number,
    set_text,
    text_of,
)
from beamsplit.media.documents.office.word import SIGNS

MERGED_RANGE = re.compile(r"([A-Z]+)(\d{1,7}):[A-Z]+(\d{1,7})")
# In a number's format, what is quoted, bracketed or escaped, or else a sign such as € or £.
BARE_SIGN = re.compile(r'"[^"]*"|\[[^]]*]|[\\_*].|([^ -~])')


def rewrite(package: Package, gallery: Gallery) -> None:
    main = package.main
    if main.endswith(".bin"):  # The parts of an .xlsb file are not XML.
        return
    for entry in find_all(package.tree(main), "sheet"):
        if entry.get("state") == "hidden":  # Other sheets often take their figures from it.
            del entry.attrib["state"]
            entry.set("name", f"{entry.get('name')} (hidden)")
    strings: list[Element] = []
    for part in package.related(main, "sharedStrings"):
        _mark_runs(package.tree(part))
        strings = find_all(package.tree(part), "si")
    for part in package.related(main, "styles"):
        _quote_signs(package.tree(part))
    is_uncalculated = attribute(package.tree(main), "fullCalcOnLoad", "calcPr") in TRUE
    for part in package.related(main, "worksheet"):
        sheet = package.tree(part)
        _mark_runs(sheet)
        _show_formulas(sheet, is_uncalculated)
        _repeat_merged_cells(sheet, strings)
        notes = [*_read_comments(package, part), *_read_drawings(package, part, gallery)]
        if any(each.get("hidden") in TRUE for each in find_all(sheet, "row", "col")):
            notes.append(notation.note("This sheet has hidden rows or columns, left out here."))
        _append_rows(sheet, notes)


def _mark_runs(tree: Element) -> None:
    for position in find_all(tree, "vertAlign"):
        if sign := SIGNS.get(position.get("val")):
            for piece in position.getparent().itersiblings("{*}t"):
                set_text(piece, notation.mark(piece.text or "", sign))


def _quote_signs(styles: Element) -> None:
    """anydoc ignores a number's whole format if it has a bare sign, and the currency is lost."""
    for each in find_all(styles, "numFmt"):
        code = each.get("formatCode", "")
        each.set("formatCode", BARE_SIGN.sub(lambda m: f'"{m[1]}"' if m[1] else m[0], code))


def _show_formulas(sheet: Element, is_uncalculated: bool) -> None:
    """Shows the formula in each cell that has no stored result.

    A script that writes a workbook stores no results, and the cell would look empty. XlsxWriter
    stores 0 instead, and asks for the workbook to be calculated when it is opened."""
    no_results = (None, "", "0") if is_uncalculated else (None, "")
    for formula in find_all(sheet, "f"):
        cell = formula.getparent()
        if formula.text and cell.get("t") != "str" and cell.findtext("{*}v") in no_results:
            _write_cell(cell, f"={formula.text}")


def _repeat_merged_cells(sheet: Element, strings: list[Element]) -> None:
    merges = find_all(sheet, "mergeCell")
    cells = {cell.get("r"): cell for cell in find_all(sheet, "c")} if merges else {}
    rows = {int(number(row.get("r"))): row for row in find_all(sheet, "row")} if merges else {}
    for merge in merges:
        span = MERGED_RANGE.fullmatch(merge.get("ref", ""))
        if not span or (first := cells.get(span[1] + span[2])) is None or span[2] == span[3]:
            continue
        index = int(number(first.findtext("{*}v")))
        source = strings[index] if first.get("t") == "s" and 0 <= index < len(strings) else first
        if not has_words(text_of(source)):
            continue
        merge.getparent().remove(merge)
        for ordinal in range(int(span[2]) + 1, min(int(span[3]), max(rows)) + 1):
            if ordinal in rows:
                repeat = copy.deepcopy(first)
                repeat.set("r", f"{span[1]}{ordinal}")
                if (covered := cells.get(repeat.get("r"))) is not None:
                    covered.getparent().replace(covered, repeat)
                else:
                    rows[ordinal].append(repeat)


def _read_comments(package: Package, sheet: str) -> Iterator[str]:
    # A thread is also stored as a plain comment, for older versions of Excel.
    for part in package.related(sheet, "comments"):
        for each in find_all(package.tree(part), "comment"):
            yield comment(None, text_of(each), each.get("ref", ""))


def _read_drawings(package: Package, sheet: str, gallery: Gallery) -> Iterator[str]:
    for part in package.related(sheet, "drawing"):
        drawing = package.tree(part)
        for text in filter(None, map(text_of, find_all(drawing, "sp"))):
            yield notation.note(f"Text box: {text}")
        for picture in find_all(drawing, "pic"):
            file = package.file(package.target(part, attribute(picture, "embed", "//blip")))
            yield gallery.add(file, attribute(picture, "descr", "//cNvPr"))
        for chart in map(package.tree, package.related(part, "chart")):
            ranges = ", ".join(each.text or "" for each in find_all(chart, "f"))
            yield notation.note(f"Chart of {ranges}: {text_of(chart)}")


def _append_rows(sheet: Element, texts: list[str]) -> None:
    for data in find_all(sheet, "sheetData") if texts else ():
        # Formatting alone may reach the last row that a sheet can have.
        while len(data) and not find_all(data[-1], "v", "is"):
            del data[-1]
        last = max(len(data), int(number(data[-1].get("r"))) if len(data) else 0)
        column = _find_first_shown_column(sheet)
        for ordinal, text in enumerate(texts, last + 1):
            data.append(row := make(data, "row", "c"))
            row.set("r", str(ordinal))
            row[0].set("r", f"{column}{ordinal}")
            _write_cell(row[0], text)


def _find_first_shown_column(sheet: Element) -> str:
    first = 1
    for column in find_all(sheet, "col"):
        if column.get("hidden") in TRUE and number(column.get("min")) == first:
            first = int(number(column.get("max"))) + 1
    return chr(ord("A") + min(max(first, 1), 26) - 1)


def _write_cell(cell: Element, text: str) -> None:
    cell.set("t", "inlineStr")
    cell[:] = [make(cell, "is", "t", text=text)]
