"""Opens a PDF, and reads or draws its pages."""

import ctypes
from collections.abc import Iterator
from contextlib import closing, contextmanager
from typing import Any

import pypdfium2 as pdfium
from pypdfium2 import raw

from beamsplit.errors import InvalidRequest
from beamsplit.media.documents.messages import PageDrawn, PageRead, Task
from beamsplit.media.documents.notation import PICTURE
from beamsplit.media.documents.pdf.damage import Damage
from beamsplit.media.documents.pdf.forms import Annotations
from beamsplit.media.documents.pdf.graphics import Graphics
from beamsplit.media.documents.pdf.letters import Letters
from beamsplit.media.documents.pdf.tables import Tables
from beamsplit.media.documents.pdf.text import MOST_JUNK, blot_junk, write_page

DRAW_FLAGS = raw.FPDF_ANNOT | raw.FPDF_REVERSE_BYTE_ORDER
# Past this share of junk, what is left of a page's text is likely to be junk too.
ALL_JUNK = 0.9


def read(task: Task) -> Iterator[PageRead]:
    pdf = _open(task)
    damage, tables = Damage(pdf, task.file), Tables()
    for number in range(1, len(pdf) + 1):
        with _open_page(pdf, number) as page:
            graphics = Graphics(page)
            graphics.check_sizes(number, task.max_pixels)
            if damage.affects(number - 1, is_blank=not graphics.count):
                raise _refuse_damaged(number)
            graphics.drop_hidden_text()
            with closing(page.get_textpage()) as textpage:
                letters = Letters(textpage, page.get_bbox())
            junk = blot_junk(letters)
            if junk > ALL_JUNK:
                letters.runs, letters.askew = [], []
            annotations, (width, height) = Annotations(pdf, page), page.get_size()
            is_scan = graphics.is_scan(letters.runs, letters.visible, letters.turn)
            has_figure = graphics.has_figure(has_text=bool(letters.runs))
            if graphics.has_lost_image():
                raise _refuse_damaged(number)
        fields = annotations.read_fields(pdf, number - 1)
        text = write_page(letters, fields, graphics.find_rules(letters.turn), tables)
        text = "\n".join([text, *dict.fromkeys(annotations.comments)]).strip()
        is_scan = is_scan or junk > MOST_JUNK or (annotations.has_drawings and not text)
        mark = PICTURE if has_figure and not is_scan else ""
        yield PageRead(width, height, text + mark, is_scan)


def draw(task: Task) -> Iterator[PageDrawn]:
    pdf = _open(task)
    for drawing in task.drawings:
        (height, width), (rows, columns) = drawing.size, drawing.canvas
        place = ((columns - width) // 2, (rows - height) // 2, width, height)
        rgb = bytearray(b"\xff") * (rows * columns * 3)
        buffer = (ctypes.c_ubyte * len(rgb)).from_buffer(rgb)
        bitmap = pdfium.PdfBitmap.new_native(columns, rows, raw.FPDFBitmap_BGR, buffer=buffer)
        with _open_page(pdf, drawing.number) as page, closing(bitmap):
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
    task.check_pages(len(pdf))
    return pdf


@contextmanager
def _open_page(pdf: Any, number: int) -> Iterator[Any]:
    try:
        with closing(pdf[number - 1]) as page:
            yield page
    except pdfium.PdfiumError:
        raise _refuse_damaged(number) from None


def _refuse_damaged(number: int) -> InvalidRequest:
    return InvalidRequest(f"page {number} of the PDF is damaged")
