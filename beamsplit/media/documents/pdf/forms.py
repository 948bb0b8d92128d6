"""Filled fields, stamps and comments, which a viewer shows but a page's own text leaves out."""

from contextlib import closing
from typing import Any

from pypdfium2 import raw

from beamsplit.media.documents.pdf.calls import Box, read_string, skip_checks

HIDDEN = raw.FPDF_ANNOT_FLAG_HIDDEN | raw.FPDF_ANNOT_FLAG_NOVIEW
NOT_COMMENTS = (raw.FPDF_ANNOT_POPUP, raw.FPDF_ANNOT_WIDGET)
CHOICES = (raw.FPDF_FORMFIELD_COMBOBOX, raw.FPDF_FORMFIELD_LISTBOX)
COMB = 1 << 24

# A page may have hundreds of links.
get_annotation = skip_checks(raw.FPDFPage_GetAnnot, raw.FPDF_ANNOTATION)
get_subtype = skip_checks(raw.FPDFAnnot_GetSubtype)
close_annotation = skip_checks(raw.FPDFPage_CloseAnnot, None)


class Annotations:
    """One page's annotations. `read_fields` changes the page, so call it after closing that."""

    def __init__(self, pdf: Any, page: Any) -> None:
        self._form = pdf.formenv
        self.comments: list[str] = []
        self.has_drawings = False
        """Whether it has handwriting, or a stamp that may be a picture."""
        self._fields: list[tuple[Box, str, str, bool]] = []
        """Each field's box, label and stored value, and whether it may show another value."""
        for index in range(raw.FPDFPage_GetAnnotCount(page)):
            kind = get_subtype(annotation := get_annotation(page.raw, index))
            if kind != raw.FPDF_ANNOT_LINK and not raw.FPDFAnnot_GetFlags(annotation) & HIDDEN:
                self._read(annotation, kind)
            close_annotation(annotation)

    def read_fields(self, pdf: Any, index: int) -> list[tuple[Box, str]]:
        """Writes each field as `label: value`.

        A field may store 0.125 and show 12.5%. The value that it shows is used."""
        shown = _read_appearances(pdf, index, [box for box, *_, drawn in self._fields if drawn])
        values = ((box, label, shown.get(box) or value) for box, label, value, _ in self._fields)
        return [(box, f"{label}: {value}") for box, label, value in values if value]

    def _read(self, annotation: Any, kind: int) -> None:
        if kind == raw.FPDF_ANNOT_WIDGET and self._form:
            self._read_field(annotation)
        elif kind not in NOT_COMMENTS:
            self.has_drawings |= kind in (raw.FPDF_ANNOT_INK, raw.FPDF_ANNOT_STAMP)
            if comment := read_string(raw.FPDFAnnot_GetStringValue, annotation, b"Contents"):
                self.comments.append(f"Comment: {comment}")
            elif kind in (raw.FPDF_ANNOT_STAMP, raw.FPDF_ANNOT_FREETEXT):
                self._fields.append((_read_box(annotation), "Stamp", "", True))

    def _read_field(self, widget: Any) -> None:
        form = self._form
        kind = raw.FPDFAnnot_GetFormFieldType(form, widget)
        flags = raw.FPDFAnnot_GetFormFieldFlags(form, widget)
        value = read_string(raw.FPDFAnnot_GetFormFieldValue, form, widget)
        if kind == raw.FPDF_FORMFIELD_TEXTFIELD and flags & raw.FPDF_FORMFLAG_TEXT_PASSWORD:
            return
        if kind in CHOICES:
            options = range(raw.FPDFAnnot_GetOptionCount(form, widget))
            chosen = [at for at in options if raw.FPDFAnnot_IsOptionSelected(form, widget, at)]
            labels = [read_string(raw.FPDFAnnot_GetOptionLabel, form, widget, at) for at in chosen]
            value = ", ".join(labels) or value
        elif kind == raw.FPDF_FORMFIELD_RADIOBUTTON and not raw.FPDFAnnot_IsChecked(form, widget):
            return
        elif kind == raw.FPDF_FORMFIELD_CHECKBOX and not raw.FPDFAnnot_IsChecked(form, widget):
            value = "Off"
        label = read_string(raw.FPDFAnnot_GetFormFieldAlternateName, form, widget)
        label = label or read_string(raw.FPDFAnnot_GetFormFieldName, form, widget)
        is_drawn = kind in (raw.FPDF_FORMFIELD_TEXTFIELD, raw.FPDF_FORMFIELD_SIGNATURE)
        # A long value scrolls out of its box, and a comb spaces its letters out.
        is_drawn = is_drawn and not flags & (raw.FPDF_FORMFLAG_TEXT_MULTILINE | COMB)
        self._fields.append((_read_box(widget), label, value.replace("\r", "\n"), is_drawn))


def _read_box(annotation: Any) -> Box:
    rect = raw.FS_RECTF()
    raw.FPDFAnnot_GetRect(annotation, rect)
    (left, right), (bottom, top) = sorted((rect.left, rect.right)), sorted((rect.bottom, rect.top))
    return left, bottom, right, top


def _read_appearances(pdf: Any, index: int, boxes: list[Box]) -> dict[Box, str]:
    """Reads the text that annotations draw in each box. PDFium reads it only once it is on the
    page."""
    if not boxes:
        return {}
    with closing(pdf[index]) as page:
        own = raw.FPDFPage_CountObjects(page)
        if raw.FPDFPage_Flatten(page, raw.FLAT_NORMALDISPLAY) != raw.FLATTEN_SUCCESS:
            return {}
    with closing(pdf[index]) as page:
        for position in range(own):
            raw.FPDFPageObj_SetIsActive(raw.FPDFPage_GetObject(page, position), False)
        with closing(page.get_textpage()) as letters:
            texts = {}
            for left, bottom, right, top in boxes:
                inset = min(top - bottom, right - left) / 5  # The next field's text may touch it.
                text = letters.get_text_bounded(left + 1, bottom + inset, right - 1, top - inset)
                texts[left, bottom, right, top] = " ".join(text.split())
    return {box: text for box, text in texts.items() if text.isprintable()}
