"""Converts an Office file with anydoc, and finds its pictures.

anydoc drops some of what a reader sees, such as raised digits, headers and comments. So each
format's own module first rewrites those as plain text, in a copy of the file.
"""

import io
import re
from collections.abc import Iterator

import anydoc

from beamsplit.errors import InvalidRequest, TooLarge, quote
from beamsplit.media.decode.images import OpenImage, Picture
from beamsplit.media.documents import notation, pictures
from beamsplit.media.documents.messages import PageDrawn, PageRead, Task, TextRead
from beamsplit.media.documents.office import opendocument, rtf, sheets, slides, word
from beamsplit.media.documents.office.package import PICTURE_MARK, Gallery, Package

REWRITERS = {
    "docx": word.rewrite,
    "pptx": slides.rewrite,
    "xlsx": sheets.rewrite,
    "odt": opendocument.rewrite,
    "odp": opendocument.rewrite,
    "ods": opendocument.rewrite,
}
# anydoc reads these too, but with deleted words and raised digits run into the text.
NEWER_FORMATS = {"doc": "docx", "ppt": "pptx"}
ENCRYPTED = "EncryptedPackage".encode("utf-16-le")
# A table that marks no row as its header gets an empty one, though its first row is usually that.
EMPTY_HEADER = re.compile(r"^\|(?:  \|)+\n(\|(?: --- \|)+\n)(\|.*\n)", re.MULTILINE)
# A picture with a side shorter than this, in pixels, is a bullet or a line.
SMALLEST_SIDE = 16


def read(task: Task) -> Iterator[TextRead | PageRead]:
    kind, file, gallery = _rewrite(task)
    try:
        text = anydoc.to_markdown_bytes(file, kind)
    except anydoc.ResourceLimitError as error:
        raise TooLarge(f"it is too large to convert: {quote(str(error), 200)}") from None
    except anydoc.EncryptedError:
        raise InvalidRequest("the file is encrypted; send it without its password") from None
    except anydoc.ConvertError as error:
        raise InvalidRequest(f"the file is damaged: {quote(str(error), 200)}") from None
    except BaseException as error:
        if type(error).__name__ != "PanicException":  # Rust's. Its class cannot be imported.
            raise
        raise InvalidRequest("the file is damaged") from None
    shown: dict[int, PageRead] = {}

    def insert_picture(match: re.Match[str]) -> str:
        """A picture that comes again, such as a logo on every slide, is shown only once."""
        if (index := int(match[1])) in shown or index >= len(gallery.files):
            return ""
        try:
            height, width = Picture(io.BytesIO(gallery.files[index]), task.max_pixels).header.size
            is_scan = index in gallery.scans and pictures.is_sheet(gallery.files[index], task)
        except TooLarge as error:
            raise TooLarge(f"picture {index + 1}: {error.message}") from None
        except InvalidRequest:
            return notation.note("A picture here is in a format that cannot be shown.")
        if min(height, width) < SMALLEST_SIDE:
            return ""
        shown[index] = PageRead(width, height, "", is_scan, index + 1)
        return notation.PICTURE

    text = EMPTY_HEADER.sub(r"\2\1", text)
    text = PICTURE_MARK.sub(insert_picture, text.replace(notation.PICTURE, ""))
    task.check_pages(len(shown), "pictures")
    yield TextRead(notation.spell_out(text).strip())
    yield from shown.values()


def draw(task: Task) -> Iterator[PageDrawn]:
    _, _, gallery = _rewrite(task)
    for drawing in task.drawings:
        picture = OpenImage(io.BytesIO(gallery.files[drawing.number - 1]), task.max_pixels)
        yield pictures.draw_picture(picture, drawing)


def _rewrite(task: Task) -> tuple[anydoc.Format, bytes, Gallery]:
    gallery = Gallery()
    # Opening it checks its unpacked size, before anydoc unpacks any of it.
    package = Package(task) if task.file.startswith(b"PK") else None
    kind = anydoc.format_from_bytes(task.file)
    if kind == "rtf":
        return kind, rtf.rewrite(task.file, gallery), gallery
    if package and kind in REWRITERS:
        REWRITERS[kind](package, gallery)
        return kind, package.save(), gallery
    if kind == "xlsx":  # anydoc has one name for every kind of workbook, .xls included.
        return kind, task.file, gallery
    if kind in NEWER_FORMATS:
        raise InvalidRequest(f"it is an old .{kind} file; save it as .{NEWER_FORMATS[kind]} or PDF")
    if not package and ENCRYPTED in task.file:
        raise InvalidRequest("the file is encrypted; send it without its password")
    raise InvalidRequest(
        "it is an archive or a damaged file, and not a Word, PowerPoint, Excel or OpenDocument file"
    )
