"""Rewrites what anydoc would drop from a .docx file as plain text."""

import copy

from beamsplit.media.documents import notation
from beamsplit.media.documents.office.package import (
    Element,
    Gallery,
    Package,
    attribute,
    comment,
    find_all,
    has_words,
    make,
    name_of,
    number,
    set_text,
    text_of,
)

SIGNS = {"superscript": notation.RAISED, "subscript": notation.LOWERED}
OFF = (None, "0", "false", "off")
# In half points, and in characters.
LEAST_SHIFT, LONGEST_MARK = 4, 8
# Half the area of an A4 page, in the units of a drawing: 914,400 to the inch.
HALF_PAGE = 8.27 * 11.69 * 914_400**2 / 2
# The Symbol font has Greek letters at the codes of these Latin ones, and signs at the codes after.
SYMBOL_FONT = str.maketrans(
    "abgdezhqiklmnxprstufcywGDQLXPSFYW\xa3\xb3\xb9\xbb\xb4\xb8\xae",
    "αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ≤≥≠≈×÷→",  # noqa: RUF001
)


def rewrite(package: Package, gallery: Gallery) -> None:
    main = package.main
    styles = {
        attribute(style, "styleId"): style
        for part in package.related(main, "styles")
        for style in find_all(package.tree(part), "style")
    }
    comments = {
        attribute(each, "id"): comment(attribute(each, "author"), text_of(each))
        for part in package.related(main, "comments")
        for each in find_all(package.tree(part), "comment")
    }
    for part in (main, *package.related(main, "footnotes", "endnotes", "header", "footer")):
        tree = package.tree(part)
        for run in find_all(tree, "r"):
            _rewrite_run(run, styles, comments)
        _repeat_merged_cells(tree)
        if part == main:
            _mark_pictures(package, part, gallery)
    for body in find_all(package.tree(main), "body"):
        for kind, at in (("header", 0), ("footer", len(body))):
            texts = (text_of(package.tree(part)) for part in package.related(main, kind))
            for text in dict.fromkeys(filter(None, texts)):
                line = notation.note(f"{kind.title()}: {text}")
                body.insert(at and len(body), make(body, "p", "r", "t", text=line))


def _rewrite_run(
    run: Element, styles: dict[str | None, Element], comments: dict[str | None, str]
) -> None:
    for child in run:
        if (name := name_of(child)) not in ("t", "rPr") and (text := _spell(child, name, comments)):
            # What follows the start of a field is its code, which is not shown.
            if name == "fldChar":
                run.addprevious(make(run, "r", "t", text=text))
            else:
                run.replace(child, make(run, "t", text=text))
    if run.find("{*}rPr") is None:
        return

    def stated(name: str) -> str | None:
        own = attribute(run, "val", f"rPr/{name}")
        style = styles.get(attribute(run, "val", "rPr/rStyle") or "none")
        return own if own is not None or style is None else attribute(style, "val", f"rPr/{name}")

    is_hidden, sign = stated("vanish") not in OFF, SIGNS.get(stated("vertAlign") or "")
    sign = sign or _choose_shift_sign(run, number(stated("position")))
    is_symbol = attribute(run, "ascii", "rPr/rFonts") == "Symbol"
    for piece in run.findall("{*}t") if is_hidden or sign or is_symbol else ():
        text = "" if is_hidden else piece.text or ""
        text = text.translate(SYMBOL_FONT) if is_symbol else text
        set_text(piece, notation.mark(text, sign) if sign else text)


def _choose_shift_sign(run: Element, shift: float) -> str | None:
    """Treats a run that is shifted up or down as raised or lowered. LibreOffice saves some so."""
    if abs(shift) < LEAST_SHIFT:
        return None
    # A long text, or a large initial in a paragraph of its own, is moved for its looks.
    if len(text_of(run)) > LONGEST_MARK or len(run.getparent().findall("{*}r")) < 2:
        return None
    return notation.RAISED if shift > 0 else notation.LOWERED


def _spell(element: Element, name: str, comments: dict[str | None, str]) -> str | None:
    """Returns the text that one of a run's children shows."""
    if name == "commentReference":
        return f" {comments.get(attribute(element, 'id'), '')} "
    if name == "noBreakHyphen":
        return "-"
    if name == "sym":
        digits = (attribute(element, "char") or "")[-2:].upper()
        code = int(digits, 16) if digits and set(digits) <= set("0123456789ABCDEF") else 0
        if attribute(element, "font") == "Symbol" and code > 31 and code != 0xB7:
            return chr(code).translate(SYMBOL_FONT)
        return notation.SYMBOLS.get(chr(0xF000 + code))
    if name != "fldChar":
        return None
    for box in find_all(element, "checkBox"):
        states = (attribute(box, "val", state) for state in ("checked", "default"))
        return "☐" if next((each for each in states if each is not None), None) in OFF else "☒"
    chosen = int(number(attribute(element, "val", "//ddList/result")))
    entries = find_all(element, "listEntry")[chosen:]
    return attribute(entries[0], "val") if entries else None


def _repeat_merged_cells(tree: Element) -> None:
    for table in find_all(tree, "tbl"):
        above: dict[float, Element] = {}
        for row in table.findall("{*}tr"):
            column = number(attribute(row, "val", "trPr/gridBefore"))
            for cell in row.findall("{*}tc"):
                if attribute(cell, "val", "tcPr/vMerge") not in ("", "continue"):
                    above[column] = cell
                elif column in above and has_words(text_of(above[column])):
                    cell[:] = map(copy.deepcopy, above[column])
                    for merge in find_all(cell, "vMerge"):
                        merge.getparent().remove(merge)
                column += number(attribute(cell, "val", "tcPr/gridSpan")) or 1


def _mark_pictures(package: Package, part: str, gallery: Gallery) -> None:
    for image in find_all(package.tree(part), "blip", "imagedata"):
        holder = next(image.iterancestors("{*}drawing", "{*}pict", "{*}object"), None)
        run = next(image.iterancestors("{*}r"), None)
        # A drawing may have an older copy of itself, for programs that cannot show it.
        if run is None or holder is None or list(image.iterancestors("{*}Fallback")):
            continue
        link = attribute(image, "embed") or attribute(image, "id")
        width, height = (number(attribute(holder, side, "//extent")) for side in ("cx", "cy"))
        is_backdrop = attribute(holder, "behindDoc", "anchor") not in (*OFF, "")
        is_scan = width * height > HALF_PAGE and not is_backdrop
        description = attribute(holder, "descr", "//docPr")
        for properties in find_all(holder, "docPr", "cNvPr"):
            properties.attrib.pop("descr", None)
        stand_in = gallery.add(package.file(package.target(part, link)), description, is_scan)
        run.append(make(run, "t", text=stand_in))
