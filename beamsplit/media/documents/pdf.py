"""Reads and draws a PDF's pages with PDFium. Only the worker process may import this."""

import ctypes
import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from beamsplit.errors import InvalidRequest, TooLarge
from beamsplit.media.documents.messages import PageDrawn, PageRead, Task

DRAW_FLAGS = raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER
# A scanner may stamp a page with its number or its own name, which is not the page's text.
STAMP_CHARACTERS = 40
# What PDFium gives for the letters of a font that does not say which letters it holds.
NOT_LETTERS = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ue000-\uf8ff\ufffd]")
# PDFium's marks for a hyphen at the end of a line.
LINE_END_HYPHENS = str.maketrans({"\x02": "-", "\ufffe": "-"})
COMMENTS = (raw.FPDF_ANNOT_TEXT, raw.FPDF_ANNOT_FREETEXT, raw.FPDF_ANNOT_HIGHLIGHT)
HIDDEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW


def read(task: Task) -> Iterator[PageRead]:
    pdf, characters = _open(task), 0
    for number in range(1, len(pdf) + 1):
        with _page(pdf, number) as page:
            covered = _share_under_images(page, number, task.max_pixels)
            text = "\n".join([_printed_text(page), *_annotations(page, pdf.formenv)]).strip()
            is_blank = not (raw.FPDFPage_CountObjects(page) or raw.FPDFPage_GetAnnotCount(page))
            is_scan = len(text) < STAMP_CHARACTERS if covered > 0.5 else not (text or is_blank)
            width, height = page.get_size()
        if (characters := characters + len(text)) > task.max_characters:
            raise TooLarge(
                f"it has {characters:,} characters by page {number}; "
                f"the limit is {task.max_characters:,}"
            )
        yield PageRead(width, height, text, is_scan)


def draw(task: Task) -> Iterator[PageDrawn]:
    pdf = _open(task)
    for drawing in task.drawings:
        (height, width), (rows, columns) = drawing.size, drawing.canvas
        place = ((columns - width) // 2, (rows - height) // 2, width, height)
        rgb = bytearray(b"\xff") * (rows * columns * 3)
        buffer = (ctypes.c_ubyte * len(rgb)).from_buffer(rgb)
        bitmap = pdfium.PdfBitmap.new_native(columns, rows, raw.FPDFBitmap_BGR, buffer=buffer)
        with _page(pdf, drawing.number) as page, closing(bitmap):
            # pypdfium2's own `render` has one scale for both sides, so it can miss the exact size.
            raw.FPDF_RenderPageBitmap(bitmap, page, *place, 0, DRAW_FLAGS)
            if pdf.formenv:
                raw.FPDF_FFLDraw(pdf.formenv, bitmap, page, *place, 0, DRAW_FLAGS)
        yield PageDrawn(rgb)


def _open(task: Task) -> Any:
    try:
        pdf = pdfium.PdfDocument(task.file)
    except pdfium.PdfiumError as error:
        if error.err_code in (raw.FPDF_ERR_PASSWORD, raw.FPDF_ERR_SECURITY):
            raise InvalidRequest("the PDF is encrypted; send it without its password") from None
        raise InvalidRequest("the PDF is damaged or cut short, or has no pages") from None
    # PDFium repairs a file that is cut short, and then shows the lost pages as blank ones.
    if b"%%EOF" not in task.file[-1024:] and not raw.FPDF_DocumentHasValidCrossReferenceTable(pdf):
        raise InvalidRequest("the PDF is cut short")
    if pdf.get_formtype() == raw.FORMTYPE_XFA_FULL:
        raise InvalidRequest("the PDF is a dynamic XFA form; print it to a plain PDF first")
    pdf.init_forms()
    if pdf.formenv:
        raw.FPDF_RemoveFormFieldHighlight(pdf.formenv)
    if len(pdf) > task.max_pages:
        raise TooLarge(f"it has {len(pdf):,} pages; the limit is {task.max_pages:,}")
    return pdf


@contextmanager
def _page(pdf: Any, number: int) -> Iterator[Any]:
    try:
        with closing(pdf[number - 1]) as page:
            yield page
    except pdfium.PdfiumError:
        raise InvalidRequest(f"page {number} of the PDF is damaged") from None


def _share_under_images(page: Any, number: int, max_pixels: int) -> float:
    """It also checks their size, because PDFium leaves out an image that it has no memory for."""
    area = 0.0
    for image in page.get_objects([raw.FPDF_PAGEOBJ_IMAGE]):
        width, height = image.get_px_size()
        if width * height > max_pixels:
            raise TooLarge(
                f"an image on page {number} has {width * height:,} pixels ({width}x{height}); "
                f"the limit is {max_pixels:,}"
            )
        left, bottom, right, top = image.get_bounds()
        area += (right - left) * (top - bottom)
    return float(area / (page.get_width() * page.get_height()))


def _printed_text(page: Any) -> str:
    with closing(page.get_textpage()) as letters:
        text: str = letters.get_text_bounded()
    text = text.translate(LINE_END_HYPHENS).replace("\r", "").strip()
    return text if len(NOT_LETTERS.sub("", text)) > len(text) / 2 else ""


def _annotations(page: Any, form: Any) -> list[str]:
    """Filled fields and comments, which a viewer shows but the page's text leaves out."""
    lines = []
    for index in range(raw.FPDFPage_GetAnnotCount(page)):
        annotation = raw.FPDFPage_GetAnnot(page, index)
        kind = raw.FPDFAnnot_GetSubtype(annotation)
        if not raw.FPDFAnnot_GetFlags(annotation) & HIDDEN:
            if kind == raw.FPDF_ANNOT_WIDGET and form:
                lines.append(_field(form, annotation))
            elif kind in COMMENTS:
                comment = _string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents")
                lines.append(comment and f"Comment: {comment}")
        raw.FPDFPage_CloseAnnot(annotation)
    # Each button of a radio group gives the same line.
    return list(dict.fromkeys(filter(None, lines)))


def _field(form: Any, widget: Any) -> str:
    value = _string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
    if not value or raw.FPDFAnnot_GetFormFieldFlags(form, widget) & raw.FPDF_FORMFLAG_TEXT_PASSWORD:
        return ""
    label = _string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget)
    return f"{label or _string(raw.FPDFAnnot_GetFormFieldName, form, widget)}: {value}"


def _string(getter: Callable[..., int], *arguments: Any) -> str:
    """PDFium's getters first report a length, and then fill a buffer with UTF-16."""
    buffer = ctypes.create_string_buffer(getter(*arguments, None, 0))
    getter(*arguments, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), len(buffer))
    return buffer.raw.decode("utf-16-le", errors="replace").rstrip("\0")
