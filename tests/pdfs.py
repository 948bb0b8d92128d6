"""PDFs made on the spot, and the message parts that carry them."""

import io

from PIL import Image, ImageDraw, ImageFont
from reportlab.lib.utils import ImageReader
from reportlab.pdfgen.canvas import Canvas

from tests.pictures import data_url

LETTER = (612, 792)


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
