"""A page is a scan, or its text is junk, by what covers it."""

import numpy as np
import pytest
from PIL import Image, ImageDraw
from reportlab.lib.utils import ImageReader

from beamsplit.errors import TooLarge
from beamsplit.media.documents.notation import PICTURE
from tests.support.pdfs import LETTER, pdf, placed, scanned, stamped_scan, unmapped_pdf, with_font
from tests.unit.media.inputs import difference, encode, photograph, scene

STAMP = "Electronically signed and certified on 2024-05-01, ref. 77"


def in_a_form(canvas):
    canvas.beginForm("scan")
    canvas.drawImage(ImageReader(scanned("OWL")), 0, 0, 61.2, 79.2)
    canvas.endForm()
    placed((20, 20, STAMP))(canvas)
    canvas.scale(10, 10)
    canvas.doForm("scan")


def in_strips(canvas):
    sheet = scanned("OWL")
    for at in range(10):
        strip = sheet.crop((0, 55 * at, 425, 55 * at + 55))
        canvas.drawImage(ImageReader(strip), 0, 79.2 * (9 - at), 612, 79.2)
    placed((20, 20, STAMP))(canvas)


def pasted(canvas):
    placed((72, 690, "Amendment"))(canvas)
    canvas.translate(72, 100)
    canvas.scale(0.7, 0.7)
    stamped_scan()(canvas)


def outlines(canvas):
    for at in range(900):
        canvas.circle(100 + at % 45 * 9, 300 + at // 45 * 14, 3)
    placed((20, 20, STAMP))(canvas)


def recognised(canvas, lines=12):
    stamped_scan()(canvas)
    text = canvas.beginText(72, 640)
    text.setTextRenderMode(3)
    text.textLines("The fee is 500 dollars a month, from the first of May.\n" * lines)
    canvas.drawText(text)


def on_a_background(canvas):
    canvas.drawImage(ImageReader(scene()), 0, 0, *LETTER)
    placed((200, 400, "Thank you", 30))(canvas)


def with_a_figure(canvas):
    canvas.drawImage(ImageReader(scanned("CHART")), 72, 300, 468, 400)
    placed(*((72, 280 - 12 * at, STAMP) for at in range(5)))(canvas)


def painted_white(canvas):
    canvas.setFillGray(1)
    canvas.rect(0, 0, *LETTER, stroke=0, fill=1)


def pictured(picture, box, *texts):
    def draw(canvas):
        canvas.drawImage(ImageReader(picture), *box)
        placed(*texts)(canvas)

    return draw


def bar_chart():
    chart = Image.new("L", (700, 500), 255)
    pen = ImageDraw.Draw(chart)
    for at, height in enumerate((150, 320, 90, 400, 240)):
        pen.rectangle((80 + 120 * at, 450 - height, 160 + 120 * at, 450), 90)
        pen.line((60, 450 - 100 * at, 680, 450 - 100 * at), 0)
        pen.text((110 + 120 * at, 460), f"Q{at + 1}", 0, font_size=16)
    return chart


def letter_on(ground, paper, pen):
    """A letter that covers part of a picture."""
    sheet, picture = Image.new("L", (420, 400), paper), ground.resize((850, 1100))
    ImageDraw.Draw(sheet).text((20, 20), f"{STAMP}\n" * 18, pen, font_size=14)
    picture.paste(sheet, (200, 300))
    return picture


def grainy_sheet():
    grain = np.random.default_rng(0).normal(0, 25, (550, 425))
    sheet = Image.new("L", (425, 550), 210)
    ImageDraw.Draw(sheet).text((60, 90), f"{STAMP}\n" * 3, 20, font_size=9)
    return Image.fromarray((np.asarray(sheet) + grain).clip(0, 255).astype(np.uint8))


PHOTO = photograph()
TITLE = (72, 300, "Annual report", 36)
FIGURES = {
    "cover": pictured(PHOTO, (0, 0, *LETTER), TITLE),
    "half a cover": pictured(PHOTO, (0, 380, 612, 412), TITLE),
    "photograph": PHOTO,
    "chart": pictured(bar_chart(), (72, 330, 468, 380), (72, 310, "Figure 1: Sales")),
    "small chart": pictured(bar_chart(), (72, 330, 280, 200), (72, 310, "Figure 1: Sales")),
    "only a logo": pictured(PHOTO, (256, 350, 100, 100)),
}
SCANS = {
    "photographed letter": pictured(letter_on(PHOTO, 200, 40), (0, 0, *LETTER), TITLE),
    "grainy": pictured(grainy_sheet(), (0, 0, *LETTER), (150, 300, STAMP)),
    "light on dark": letter_on(Image.new("L", (1, 1), 20), 20, 240),
    "stamp in the margin": stamped_scan((20, 20, STAMP)),
    "stamp in the middle": stamped_scan((150, 300, STAMP)),
    "many stamps": stamped_scan(*((20, y, STAMP * 2) for y in (10, 22, 34, 750, 762, 774))),
    "hardly recognised": lambda canvas: recognised(canvas, lines=1),
    "rubber stamp": stamped_scan((150, 200, "RECEIVED", 60)),
    **{page.__name__: page for page in (in_a_form, in_strips, pasted, outlines)},
}
OTHERS = {
    "one word": "Yes",
    "only a frame": lambda canvas: canvas.rect(30, 30, 552, 732),
    "letterhead": pictured(PHOTO, (40, 730, 50, 50), TITLE),
    "only a rule": lambda canvas: canvas.line(72, 700, 540, 700),
    **{page.__name__: page for page in (recognised, on_a_background, with_a_figure, painted_white)},
}


async def test_what_covers_a_page_decides(reader):
    pages = (await reader.read(pdf(*SCANS.values(), *OTHERS.values()))).pages
    found = [name for name, page in zip(SCANS | OTHERS, pages, strict=True) if page.is_scan]
    assert found == list(SCANS)


async def test_a_photograph_or_a_chart_is_a_figure_and_no_scan(reader):
    pages = (await reader.read(pdf(*FIGURES.values(), *OTHERS.values()))).pages
    named = dict(zip(FIGURES | OTHERS, pages, strict=True))
    assert [name for name, page in named.items() if page.is_scan] == []
    marked = [name for name, page in named.items() if page.text.endswith(PICTURE)]
    assert marked == [*FIGURES, "with_a_figure"]


@pytest.mark.parametrize("words", ["The fee is 500 dollars", "Thefeeisdueinmay"])
async def test_a_font_with_no_unicode_map_gives_no_text(reader, words):
    (page,) = (await reader.read(unmapped_pdf(words))).pages
    assert (page.text, page.is_scan) == ("", True)


async def test_a_font_that_numbers_its_glyphs_from_one_gives_no_text(reader):
    commands = b"BT /F 9 Tf 10 100 Td <0102030405062b07082c0102> Tj ET"
    font = b"<</Type/Font/Subtype/TrueType/BaseFont/AAAAAA+X/FirstChar 0/Widths[%s]>>" % (
        b"500 " * 64
    )
    (page,) = (await reader.read(with_font(commands, font))).pages
    assert (page.text, page.is_scan) == ("", True)


async def test_a_little_junk_is_marked_and_much_junk_is_a_scan(reader):
    line = b"BT /H 6 Tf 10 150 Td (%s) Tj ET"
    (page,) = (await reader.read(unmapped_pdf("Fee", line % (b"Readable words. " * 3)))).pages
    assert (page.text.splitlines()[1], page.is_scan) == ("\ufffd", False)
    (page,) = (await reader.read(unmapped_pdf("The fee is 500 dollars", line % b"Page one"))).pages
    assert (page.text, page.is_scan) == ("Page one\n\ufffd", True)


async def test_every_page_of_a_tiff_is_drawn(reading):
    sheets = [scene(), scene(84, 56), Image.new("1", (80, 50), 0)]
    file = encode(sheets[0], "TIFF", save_all=True, append_images=sheets[1:])
    for media, sheet in zip(await reading().render(file), sheets, strict=True):
        height, width, _ = media.pixels.shape
        assert difference(media.pixels, np.array(sheet.convert("RGB").resize((width, height)))) < 2
    with pytest.raises(TooLarge, match="3 pages or more; the limit is 2"):
        await reading(documents={"max_pages": 2}).read(file)


async def test_a_fax_is_stretched_to_the_shape_of_its_paper(reader):
    fax = encode(Image.new("1", (200, 140)), "TIFF", compression="group4", dpi=(200, 100))
    (page,) = (await reader.read(fax)).pages
    assert (page.width, page.height) == (200, 280)
