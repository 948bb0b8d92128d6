"""PDFs made on the spot, and the message parts that carry them."""

import io
import re

from PIL import Image, ImageDraw, ImageFont
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from tests.pictures import data_url

LETTER = (612, 792)
HELVETICA = b"<</Type/Font/Subtype/Type1/BaseFont/Helvetica>>"


def pdf(*pages, size=LETTER, **options):
    """Each page is its text, a picture that fills it, or a function that draws on the canvas."""
    file = io.BytesIO()
    canvas = Canvas(file, size, invariant=True, **options)
    for page in pages:
        if isinstance(page, str):
            lines = canvas.beginText(72, size[1] - 72)
            lines.textLines(page)
            canvas.drawText(lines)
        elif isinstance(page, Image.Image):
            canvas.drawImage(ImageReader(page), 0, 0, *size)
        else:
            page(canvas)
        canvas.showPage()
    canvas.save()
    return file.getvalue()


def written_pdf(page, *objects, catalog=b""):
    """For what ReportLab cannot make. The page is object 3, and `objects` count from 4."""
    bodies = [
        b"<</Type/Catalog/Pages 2 0 R %s>>" % catalog,
        b"<</Type/Pages/Kids[3 0 R]/Count 1>>",
        b"<</Type/Page/Parent 2 0 R/MediaBox[0 0 200 200] %s>>" % page,
        *objects,
    ]
    numbered = (b"%d 0 obj\n%s\nendobj\n" % pair for pair in enumerate(bodies, 1))
    return b"%PDF-1.7\n" + b"".join(numbered) + b"trailer\n<</Root 1 0 R>>\n%%EOF\n"


def stream(data, entries=b""):
    return b"<</Length %d %s>>\nstream\n%s\nendstream" % (len(data), entries, data)


def scanned(word, size=(425, 550)):
    """A picture of a sheet with one large word on it."""
    sheet = Image.new("L", size, 245)
    font = ImageFont.load_default(size[0] // 5)
    ImageDraw.Draw(sheet).text((size[0] / 2, size[1] / 2), word, 20, font, anchor="mm")
    return sheet


def file_part(content, name="report.pdf", label="application/pdf", **fields):
    file = {"filename": name, "file_data": data_url(content, label), **fields}
    return {"type": "file", "file": file}


def placed(*texts):
    """A page of texts, drawn in this order. Each is x, y and its words, and may have a size."""

    def draw(canvas):
        for x, y, words, *size in texts:
            canvas.setFont("Helvetica", *size or [10])
            # A negative x is where a text ends, as figures are aligned.
            (canvas.drawRightString if x < 0 else canvas.drawString)(abs(x), y, words)

    return draw


def stamped_scan(*stamps):
    """A page-sized picture of a letter, with text over it."""
    sheet = Image.new("L", (850, 1100), 245)
    lines = "The fee is 500 dollars a month, from the first of May.\n" * 12
    ImageDraw.Draw(sheet).text((100, 200), lines, 20, font_size=22, spacing=12)

    def draw(canvas):
        canvas.drawImage(ImageReader(sheet), 0, 0, *LETTER)
        placed(*stamps)(canvas)

    return draw


def with_font(commands, font, *objects):
    """A page whose font /F is object 5. `objects` count from 6."""
    page = b"/Contents 4 0 R/Resources<</Font<</F 5 0 R/H %d 0 R>>>>" % (6 + len(objects))
    return written_pdf(page, stream(commands), font, *objects, HELVETICA)


def unmapped_pdf(words, also=b""):
    """Its font holds glyph numbers, 29 below each letter's code, and does not say what they are."""
    font = (
        b"<</Type/Font/Subtype/Type0/BaseFont/AAAAAA+X/Encoding/Identity-H/DescendantFonts[6 0 R]>>"
    )
    glyphs = b"<</Type/Font/Subtype/CIDFontType2/BaseFont/AAAAAA+X/DW 500>>"
    codes = "".join(f"{ord(letter) - 29:04x}" for letter in words).encode()
    return with_font(b"BT /F 6 Tf 10 100 Td <%s> Tj ET %s" % (codes, also), font, glyphs)


def any_script_pdf(*lines):
    """Each line is x, y and its glyphs from left to right. A glyph may be several letters."""
    glyphs = list(dict.fromkeys(glyph for *_, line in lines for glyph in line))
    pairs = (f"<{33 + at:02x}> <{g.encode('utf-16-be').hex()}>" for at, g in enumerate(glyphs))
    mapping = f"begincmap {len(glyphs)} beginbfchar {' '.join(pairs)} endbfchar endcmap"
    commands = "".join(
        f"BT /F 5 Tf {x} {y} Td <{bytes(33 + glyphs.index(g) for g in line).hex()}> Tj ET "
        for x, y, line in lines
    )
    font = b"<</Type/Font/Subtype/Type1/BaseFont/Courier/ToUnicode 6 0 R>>"
    return with_font(commands.encode(), font, stream(mapping.encode()))


def with_page_spoilt(file, number):
    """Overwrites some bytes in the middle of the drawing commands of one of ReportLab's pages."""
    start, end = list(re.finditer(rb"(?s)stream\r?\n(.*?)endstream", file))[number - 1].span(1)
    middle = (start + end) // 2
    return file[:middle] + b"AAAAAAAA" + file[middle + 8 :]
