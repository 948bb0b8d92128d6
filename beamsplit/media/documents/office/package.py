"""The ZIP archive of XML parts that an Office file is, and the pictures that are found in it."""

import io
import posixpath
import re
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any, TypeAlias
from urllib.parse import unquote

from lxml import etree

from beamsplit.errors import InvalidRequest, TooLarge, quote
from beamsplit.media.documents import notation
from beamsplit.media.documents.messages import Task

Element: TypeAlias = Any
TRUE = ("1", "true")
PICTURE_MARK = re.compile("\ufdd6([0-9]{1,9})\ufdd7")
# XML takes several times its size once it is parsed, so the parts get this share of the memory.
UNPACKED_SHARE = 4
ZIP_ERRORS = (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError, ValueError, OSError)
PARSER = etree.XMLParser(resolve_entities=False, remove_comments=True, remove_pis=True)


class Gallery:
    def __init__(self) -> None:
        self.files: list[bytes] = []
        self.scans: set[int] = set()
        """The pictures that fill a page or a slide."""
        self._indices: dict[bytes, int] = {}

    def add(self, file: bytes, description: str | None = None, is_scan: bool = False) -> str:
        """Adds a picture. Returns the text that stands for it, which `PICTURE_MARK` matches."""
        if (index := self._indices.setdefault(file, len(self.files))) == len(self.files):
            self.files.append(file)
        if is_scan:
            self.scans.add(index)
        caption = notation.note(f"Picture: {description}") if description else ""
        return f" {caption}\ufdd6{index}\ufdd7 "


class Package:
    """Changes to the trees that it gives are kept by `save`.

    Elements are matched by their local names, since strict OOXML has namespaces of its own.
    """

    def __init__(self, task: Task) -> None:
        try:
            with zipfile.ZipFile(io.BytesIO(task.file)) as archive:
                entries = archive.infolist()
                size, limit = sum(e.file_size for e in entries), task.memory_bytes // UNPACKED_SHARE
                if size > limit:
                    raise TooLarge(f"it unpacks to {size:,} bytes; the limit is {limit:,}")
                # An entry may understate its size, so no more than it states is read.
                self._files = {e.filename: archive.open(e).read(e.file_size + 1) for e in entries}
        except ZIP_ERRORS as error:
            problem = f"the file is damaged or cut short: {quote(str(error))}"
            raise InvalidRequest(problem) from None
        except RuntimeError:
            raise InvalidRequest("the archive is encrypted; send it without its password") from None
        self._trees: dict[str, Element] = {}
        self._links: dict[str, dict[str, tuple[str, str]]] = {}

    def file(self, name: str) -> bytes:
        """Reads a part. A missing one, such as a picture that is only linked to, is empty."""
        return self._files.get(name, b"")

    def tree(self, name: str) -> Element:
        if name not in self._trees:
            try:
                self._trees[name] = etree.fromstring(self.file(name), PARSER)
            except etree.XMLSyntaxError as error:
                if error.code == etree.ErrorTypes.ERR_NO_MEMORY:
                    raise MemoryError from None
                problem = f"the file is damaged: its part {quote(name)} is missing or is not XML"
                raise InvalidRequest(problem) from None
        return self._trees[name]

    @property
    def main(self) -> str:
        return next(self.related("", "officeDocument"), "")

    def related(self, name: str, *kinds: str) -> Iterator[str]:
        """Yields the parts of these kinds that a part refers to."""
        links = self._links_of(name).values()
        return (target for kind, target in links if kind in kinds and target in self._files)

    def target(self, name: str, link: str | None) -> str:
        return self._links_of(name).get(link or "", ("", ""))[1]

    def save(self) -> bytes:
        while self._trees:
            name, tree = self._trees.popitem()
            self._files[name] = etree.tostring(tree, encoding="utf-8", xml_declaration=True)
        with zipfile.ZipFile(saved := io.BytesIO(), "w") as archive:
            for name in list(self._files):
                archive.writestr(name, self._files.pop(name))
        return saved.getvalue()

    def _links_of(self, name: str) -> dict[str, tuple[str, str]]:
        if name not in self._links:
            folder, base = posixpath.split(name)
            listing = posixpath.join(folder, "_rels", f"{base}.rels")
            self._links[name] = {
                link.get("Id"): (
                    link.get("Type", "").rpartition("/")[2],
                    posixpath.normpath(posixpath.join("/", folder, unquote(target))).lstrip("/"),
                )
                for link in (self.tree(listing) if listing in self._files else ())
                if (target := link.get("Target"))
            }
        return self._links[name]


def find_all(element: Element, *names: str) -> list[Element]:
    return list(element.iter(*(f"{{*}}{name}" for name in names)))


def attribute(element: Element, name: str, path: str = "") -> str | None:
    """Reads an attribute of the element at `path`, as in "rPr/vertAlign".

    The result is "" if only the attribute is missing."""
    if path:
        steps = path.removeprefix("//").split("/")
        start = ".//" if path.startswith("//") else ""
        element = element.find(start + "/".join(f"{{*}}{step}" for step in steps))
    if element is None:
        return None
    values = [value for key, value in element.attrib.items() if key.rpartition("}")[2] == name]
    return values[-1] if values else ""


def number(text: str | None) -> float:
    """Parses a number, ignoring any unit after it. Anything else is 0."""
    digits = re.match(r"-?\d{1,15}(\.\d+)?", text or "")
    return float(digits[0]) if digits else 0


def name_of(element: Element) -> str:
    return str(element.tag).rpartition("}")[2]


def make(beside: Element, *names: str, text: str | None = None) -> Element:
    """Makes nested elements in the namespace of `beside`, the innermost of which holds `text`."""
    namespace = etree.QName(beside).namespace
    outer = inner = etree.Element(etree.QName(namespace, names[0]))
    for name in names[1:]:
        inner = etree.SubElement(inner, etree.QName(namespace, name))
    if text is not None:
        set_text(inner, text)
    return outer


def set_text(element: Element, text: str) -> None:
    element.text = text
    element.set("{http://www.w3.org/XML/1998/namespace}space", "preserve")


def text_of(element: Element) -> str:
    """Returns the words of OOXML's paragraphs, on one line."""
    pieces = find_all(element, "t", "p", "tab", "br", "text")
    return " ".join("".join(piece.text or " " for piece in pieces).split())


def comment(author: str | None, text: str, location: str = "") -> str:
    about = (f" on {location}" if location else "") + (f" by {author}" if author else "")
    return notation.note(f"Comment{about}: {text}")


def has_words(text: str) -> bool:
    """Whether a cell has words, and so is a label.

    Merged rows each get their label, but a figure that was repeated would be added up twice."""
    return re.search(r"[^\W\d]", text) is not None
