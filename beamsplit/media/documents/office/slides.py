"""Rewrites what anydoc would drop from a .pptx file as plain text."""

import copy

from lxml import etree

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
    name_of,
    number,
    text_of,
)

DRAWING = "http://schemas.openxmlformats.org/drawingml/2006/main"


def rewrite(package: Package, gallery: Gallery) -> None:
    main = package.main
    deck = package.tree(main)
    area = number(attribute(deck, "cx", "sldSz")) * number(attribute(deck, "cy", "sldSz"))
    for ordinal, entry in enumerate(find_all(deck, "sldId"), 1):
        links = [value for key, value in entry.attrib.items() if key.endswith("}id")]
        if not links:  # The deck's sections list the slides again.
            continue
        part = package.target(main, links[0])
        slide = package.tree(part)
        _mark_runs(slide)
        _repeat_merged_cells(slide)
        _mark_pictures(package, part, gallery, area)
        hidden = ", hidden" if slide.get("show") in ("0", "false") else ""
        for shapes in find_all(slide, "spTree"):
            shapes.insert(0, _make_text_box(shapes, notation.note(f"Slide {ordinal}{hidden}")))
            for comments in package.related(part, "comments"):
                for each in find_all(package.tree(comments), "cm"):
                    shapes.append(_make_text_box(shapes, comment(None, text_of(each))))
        for notes in package.related(part, "notesSlide"):
            _label_notes(package.tree(notes))


def _mark_runs(tree: Element) -> None:
    for run in find_all(tree, "r"):
        if rise := number(attribute(run, "baseline", "rPr")):
            sign = notation.RAISED if rise > 0 else notation.LOWERED
            for piece in find_all(run, "t"):
                piece.text = notation.mark(piece.text or "", sign)


def _label_notes(notes: Element) -> None:
    _mark_runs(notes)
    for shape in find_all(notes, "sp"):
        if attribute(shape, "type", "//ph") == "body" and text_of(shape):
            first = find_all(shape, "p")[0]
            first.addprevious(make(first, "p", "r", "t", text="Speaker notes:"))


def _repeat_merged_cells(slide: Element) -> None:
    for table in find_all(slide, "tbl"):
        above: dict[int, Element] = {}
        for row in table.findall("{*}tr"):
            for column, cell in enumerate(row.findall("{*}tc")):
                if cell.get("vMerge") not in TRUE:
                    above[column] = cell
                elif column in above and has_words(text_of(above[column])):
                    cell[:] = map(copy.deepcopy, above[column])
                    above[column].attrib.pop("rowSpan", None)
                    del cell.attrib["vMerge"]


def _mark_pictures(package: Package, part: str, gallery: Gallery, area: float) -> None:
    slide = package.tree(part)
    has_text = bool(text_of(slide))
    for image in find_all(slide, "blip"):
        shape = next(image.iterancestors("{*}pic", "{*}sp", "{*}bg"), None)
        if shape is None or (name_of(shape) == "bg" and has_text):
            continue
        width, height = (number(attribute(shape, side, "//xfrm/ext")) for side in ("cx", "cy"))
        is_scan = not has_text and (name_of(shape) == "bg" or width * height > area / 2)
        file = package.file(package.target(part, attribute(image, "embed")))
        box = _make_text_box(
            shape, gallery.add(file, attribute(shape, "descr", "//cNvPr"), is_scan)
        )
        frame = next(shape.iterancestors("{*}graphicFrame"), shape)
        if name_of(shape) == "bg":
            for shapes in find_all(slide, "spTree"):
                shapes.append(box)
        elif frame.getparent() is not None:
            frame.addnext(box)
            if name_of(frame) == "pic":
                frame.getparent().remove(frame)


def _make_text_box(beside: Element, text: str) -> Element:
    shape = make(beside, "sp", "txBody")
    shape[0].append(make(etree.Element(etree.QName(DRAWING, "p")), "p", "r", "t", text=text))
    return shape
