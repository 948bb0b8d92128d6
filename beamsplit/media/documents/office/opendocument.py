"""Rewrites what anydoc would drop from, or run together in, an OpenDocument file as plain text."""

from lxml import etree

from beamsplit.errors import InvalidRequest
from beamsplit.media.documents import notation
from beamsplit.media.documents.office.package import (
    Element,
    Gallery,
    Package,
    attribute,
    comment,
    find_all,
    make,
    number,
)

PARAGRAPH = etree.Element("{urn:oasis:names:tc:opendocument:xmlns:text:1.0}p")
CLASS = "{urn:oasis:names:tc:opendocument:xmlns:presentation:1.0}class"
DRAWN_PAGE = "{urn:oasis:names:tc:opendocument:xmlns:drawing:1.0}page"


def rewrite(package: Package, gallery: Gallery) -> None:
    if b"encryption-data" in package.file("META-INF/manifest.xml"):
        raise InvalidRequest("the file is encrypted; send it without its password")
    content = package.tree("content.xml")
    shared = package.tree("styles.xml") if package.file("styles.xml") else PARAGRAPH
    styles = {
        attribute(s, "name"): s for tree in (shared, content) for s in find_all(tree, "style")
    }
    for span in find_all(content, "span"):
        if (style := styles.get(attribute(span, "style-name"))) is not None:
            _rewrite_span(span, style)
    for each in find_all(content, "annotation"):
        text = comment(each.findtext("{*}creator"), _text_of(each))
        _replace(each, f" {text} ")
    for image in find_all(content, "image"):
        frame = image.getparent()
        # A frame may hold the same picture again in another format, or a picture of its table.
        is_first = image is frame.find("{*}image") and frame.getparent() is not None
        if is_first and frame.find("{*}table") is None:
            file = package.file((attribute(image, "href") or "").removeprefix("./"))
            _replace(frame, gallery.add(file, frame.findtext("{*}desc")))
    for ordinal, page in enumerate(content.iter(DRAWN_PAGE), 1):
        for frame in find_all(page, "frame"):
            if (kind := frame.get(CLASS)) == "title":  # It would be moved above the slide's number.
                del frame.attrib[CLASS]
            elif kind == "page-number":
                frame.clear()
        page.insert(0, _make_text_box(page, notation.note(f"Slide {ordinal}")))
    for body in content.iterfind("{*}body/{*}text"):
        for kind in ("header", "footer"):
            for text in dict.fromkeys(filter(None, map(_text_of, find_all(shared, kind)))):
                line = make(PARAGRAPH, "p", text=notation.note(f"{kind.title()}: {text}"))
                body.insert(0 if kind == "header" else len(body), line)


def _rewrite_span(span: Element, style: Element) -> None:
    position = attribute(style, "text-position", "text-properties") or ""
    rise = {"sup": 1.0, "sub": -1.0}.get(position[:3]) or number(position)
    if attribute(style, "display", "text-properties") == "none":
        span.clear(keep_tail=True)
    elif rise and span.text:
        span.text = notation.mark(span.text, notation.RAISED if rise > 0 else notation.LOWERED)


def _replace(element: Element, text: str) -> None:
    parent = element.getparent()
    if parent.tag == DRAWN_PAGE:
        new = _make_text_box(parent, text)
    else:
        is_inline = next(element.iterancestors("{*}p", "{*}h"), None) is not None
        new = make(PARAGRAPH, "span" if is_inline else "p", text=text)
    new.tail = element.tail
    parent.replace(element, new)


def _make_text_box(page: Element, text: str) -> Element:
    frame = make(page, "frame", "text-box")
    frame[0].append(make(PARAGRAPH, "p", text=text))
    return frame


def _text_of(element: Element) -> str:
    return " ".join("".join(each.itertext()) for each in find_all(element, "p")).strip()
