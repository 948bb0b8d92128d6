"""What a page draws besides its text: the rules of its tables, and the pictures that cover it."""

import ctypes
from collections.abc import Sequence
from contextlib import closing
from itertools import compress, repeat
from typing import Any, NamedTuple

import pypdfium2 as pdfium
from pypdfium2 import raw

from beamsplit.errors import TooLarge
from beamsplit.media.documents import ink
from beamsplit.media.documents.pdf.calls import Box, point_at_items, skip_checks, turn_box
from beamsplit.media.documents.pdf.runs import Run

# In points. A path that is thinner than this, and longer, is a rule.
RULE_WIDTH = 3
# Headers, footers, letterheads and most stamps lie in this share of the page, at each edge.
MARGIN = 0.1
# Text that covers this share of a page is what the page is about, whatever lies behind it.
FULL_OF_TEXT = 0.1
# For pictures that cover over this share of a page: how many times the area of the text their ink
# must cover to make it a scan. A page-sized picture needs less than a figure does.
PAGE_INK, FIGURE_INK = 0.5, 6
PAGE_SIZED = 0.75
INK_NEEDED = ((PAGE_SIZED, PAGE_INK), (1 / 3, FIGURE_INK))
# A picture that covers less of a page than this is a logo or an ornament.
SMALLEST_FIGURE = 0.04

get_object = skip_checks(raw.FPDFPage_GetObject, raw.FPDF_PAGEOBJECT)
get_inner_object = skip_checks(raw.FPDFFormObj_GetObject, raw.FPDF_PAGEOBJECT)
get_type = skip_checks(raw.FPDFPageObj_GetType)
get_text_mode = skip_checks(raw.FPDFTextObj_GetTextRenderMode)
get_bounds = skip_checks(raw.FPDFPageObj_GetBounds)
_bounds = (ctypes.c_float * 4)()
_bounds_outputs = point_at_items(_bounds)


class RuledLines(NamedTuple):
    horizontal: list[Box]
    vertical: list[Box]


class Graphics:
    def __init__(self, page: Any) -> None:
        self._page = page
        self._images: list[tuple[Any, Box]] = []
        self._paths: list[Box] = []
        self._texts: list[Any] = []
        self._pixels = b""
        self._is_inkless = self._is_pictured = False
        self.count = raw.FPDFPage_CountObjects(page)
        self._collect(list(map(get_object, repeat(page.raw), range(self.count))), None)

    def _collect(self, objects: list[Any], matrix: Any) -> None:
        for item, kind in zip(objects, map(get_type, objects), strict=True):
            if kind == raw.FPDF_PAGEOBJ_TEXT:
                self._texts.append(item)
            elif kind == raw.FPDF_PAGEOBJ_FORM:
                stored = raw.FS_MATRIX()
                raw.FPDFPageObj_GetMatrix(item, stored)
                own = pdfium.PdfMatrix.from_raw(stored)
                places = range(raw.FPDFFormObj_CountObjects(item))
                inner = list(map(get_inner_object, repeat(item), places))
                self._collect(inner, own.multiply(matrix) if matrix else own)
            elif get_bounds(item, *_bounds_outputs):
                box: Any = matrix.on_rect(*_bounds) if matrix else tuple(_bounds[:])
                if kind == raw.FPDF_PAGEOBJ_IMAGE:
                    self._images.append((item, box))
                else:
                    self._paths.append(box)

    def check_sizes(self, number: int, max_pixels: int) -> None:
        """Refuses images that are too large.

        PDFium would leave out, in silence, an image that it has no memory for."""
        across, down = ctypes.c_uint(), ctypes.c_uint()
        for image, _ in self._images:
            raw.FPDFImageObj_GetImagePixelSize(image, across, down)
            if (pixels := across.value * down.value) > max_pixels:
                raise TooLarge(
                    f"an image on page {number} has {pixels:,} pixels "
                    f"({across.value}x{down.value}); the limit is {max_pixels:,}"
                )

    def find_rules(self, turn: int) -> RuledLines:
        boxes = [turn_box(box, turn) for box in self._paths] if turn else self._paths
        return RuledLines(
            [box for box in boxes if box[3] - box[1] < RULE_WIDTH < box[2] - box[0]],
            [box for box in boxes if box[2] - box[0] < RULE_WIDTH < box[3] - box[1]],
        )

    def is_scan(self, runs: Sequence[Run], visible: Box, turn: int) -> bool:
        """Whether pictures, and not `runs`, hold what the page shows. `visible` is the page."""
        if self._is_plain():
            return False
        left, bottom, right, top = visible
        across, down = MARGIN * (right - left), MARGIN * (top - bottom)
        area = _measure_overlap(visible)
        body = (left + across, bottom + down, right - across, top - down)
        # Large letters are a watermark or a rubber stamp more often than they are the content.
        boxes = ((r.lefts[0], r.y, r.rights[-1], r.y + min(r.size, 20)) for r in runs)
        text = 0.0
        for box in boxes:
            if (text := text + _measure_overlap(box, body) / area) > FULL_OF_TEXT:
                return False
        images = (
            sum(_measure_overlap(turn_box(box, turn), visible) for _, box in self._images) / area
        )
        needed = next((times for share, times in INK_NEEDED if images > share), None)
        if needed is not None:
            # A scanner that recognises a page's words lays invisible text over its ink.
            needed = FIGURE_INK if 2 * len(self._find_hidden_texts()) > len(self._texts) else needed
            if self._measure_ink() < needed * text:
                return False
            self._is_pictured = True
            # Few marks may be all that a scanned sheet says. Beside a caption they are a chart.
            is_sheet = (images > PAGE_SIZED or not text) and ink.is_on_paper(self._pixels, MARGIN)
            return is_sheet or ink.has_writing(self._pixels, MARGIN)
        if not runs and (images > SMALLEST_FIGURE or not self._images):
            return bool(self._images) or self._measure_ink() > 0
        # With text only in its margins, it may hold letters that are drawn as outlines.
        return not text and self._measure_ink() > FULL_OF_TEXT / 4

    def has_figure(self, has_text: bool) -> bool:
        """Whether the page shows a picture that is neither a logo nor a backdrop to its text."""
        page = self._page.get_bbox()
        area = _measure_overlap(page) or 1
        shares = [_measure_overlap(box, page) / area for _, box in self._images]
        is_figure = (SMALLEST_FIGURE < share < PAGE_SIZED or not has_text for share in shares)
        return self._is_pictured or any(is_figure)

    def has_lost_image(self) -> bool:
        """Whether the page showed no ink because its largest image cannot be decoded."""
        if not (self._images and self._is_inkless):
            return False
        image, _ = max(self._images, key=lambda each: _measure_overlap(each[1]))
        bitmap = raw.FPDFImageObj_GetBitmap(image)
        raw.FPDFBitmap_Destroy(bitmap)
        return not bitmap

    def drop_hidden_text(self) -> None:
        """Drops invisible text, except where it may be the words of a picture or of outlines."""
        if (hidden := self._find_hidden_texts()) and self._is_plain():
            for item in hidden:
                raw.FPDFPageObj_SetIsActive(item, False)

    def _is_plain(self) -> bool:
        return not self._images and len(self._paths) == sum(map(len, self.find_rules(0)))

    def _find_hidden_texts(self) -> list[Any]:
        modes = map(get_text_mode, self._texts)
        return list(compress(self._texts, map(raw.FPDF_TEXTRENDERMODE_INVISIBLE.__eq__, modes)))

    def _measure_ink(self) -> float:
        """Draws the page without its text, and measures its ink inside the margins."""
        for item in self._texts:
            raw.FPDFPageObj_SetIsActive(item, False)
        size = ink.SIZE
        with closing(pdfium.PdfBitmap.new_native(size, size, raw.FPDFBitmap_Gray)) as bitmap:
            ctypes.memset(bitmap.buffer, 255, size * size)
            raw.FPDF_RenderPageBitmap(bitmap, self._page, 0, 0, size, size, 0, 0)
            self._pixels = bytes(bitmap.buffer)
        inked = ink.measure_ink(self._pixels, MARGIN)
        self._is_inkless = not inked
        return inked


def _measure_overlap(a: Box, b: Box | None = None) -> float:
    """Returns the area that two boxes share, or that of one."""
    b = b or a
    return max(0, min(a[2], b[2]) - max(a[0], b[0])) * max(0, min(a[3], b[3]) - max(a[1], b[1]))
