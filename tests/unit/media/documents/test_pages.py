"""A PDF's pages look, and read, as they do in a viewer."""

import re

import numpy as np
import pytest
from PIL import Image

from tests.support.pdfs import HELVETICA, pdf, scanned, stream, written_pdf
from tests.unit.media.inputs import difference, model, process, scene


def ink(media):
    return int((media.pixels.max(axis=2) < 128).sum())


@pytest.mark.parametrize("kind", ["qwen2-vl", "llava-next"])
async def test_each_page_is_one_image_of_the_size_that_the_model_takes(reader, kind):
    first, second = await reader.render(pdf(scene(), "Text"), kind, room=2000)
    height, width, _ = first.pixels.shape
    assert difference(first.pixels, scene(height, width)) < 2
    assert width / height == pytest.approx(612 / 792, rel=0.03)
    assert first.digest != second.digest
    assert process(model(kind), first)["input_ids"].shape[1] == first.tokens > 1000


async def test_text_and_scans_are_told_apart(reader):
    def stamped(canvas):
        canvas.drawInlineImage(scanned("OWL"), 0, 0, 612, 792)
        canvas.drawString(20, 20, "Scanned by Acme")

    def outlines(canvas):
        canvas.circle(100, 100, 50)

    file = pdf("Café total:\n12 €", scanned("OWL"), stamped, outlines, lambda canvas: None)
    assert [(page.number, page.text, page.is_scan) for page in (await reader.read(file)).pages] == [
        (1, "Café total:\n12 €", False),
        (2, "", True),
        (3, "Scanned by Acme", True),
        (4, "", True),
        (5, "", False),
    ]


@pytest.mark.parametrize("degrees", [90, 180, 270])
async def test_a_page_is_cropped_and_turned(reader, degrees):
    # Red at the top left of the crop box, and a word on each side of its edge.
    drawing = b"1 0 0 rg 0 50 100 50 re f 0 g BT /F 9 Tf 120 20 Td (in) Tj 0 150 Td (out) Tj ET"
    page = b"/CropBox[0 0 200 100]/Rotate %d/Contents 4 0 R/Resources<</Font<</F 5 0 R>>>>"
    file = written_pdf(page % degrees, stream(drawing), HELVETICA)
    upright = Image.new("RGB", (200, 100), "white")
    upright.paste("red", (0, 0, 100, 50))
    expected = upright.rotate(-degrees, expand=True)
    (media,) = await reader.render(file)
    height, width, _ = media.pixels.shape
    assert width / height == pytest.approx(expected.width / expected.height, rel=0.05)
    assert difference(media.pixels, expected.resize((width, height))) < 3
    assert (await reader.read(file)).pages[0].text == "in"


async def test_a_filled_form_shows_its_values_and_has_them_in_its_text(reader):
    def form(name):
        def draw(canvas):
            fields = canvas.acroForm
            fields.textfield(name, name="f1", tooltip="Name", width=500, height=90, fontSize=60)
            fields.textfield("hunter2", name="pin", y=200, fieldFlags="password")
            fields.textfield("unseen", name="internal", y=300, annotationFlags="hidden")
            fields.checkbox(checked=True, name="agreed", y=400)
            for place, size in enumerate("SML"):
                fields.radio(size, selected=size == "M", name="size", x=50 * place, y=500)
            canvas.textAnnotation("Check this", Rect=(300, 600, 320, 620))

        return pdf(draw)

    lines = (await reader.read(form("Ada"))).pages[0].text.splitlines()
    assert sorted(lines) == ["Comment: Check this", "Name: Ada", "agreed: Yes", "size: M"]
    (filled,), (empty,) = await reader.render(form("Ada")), await reader.render(form(""))
    assert ink(filled) > ink(empty) + 200


async def test_a_value_with_no_stored_appearance_is_drawn(reader):
    field = b"<</Subtype/Widget/FT/Tx/T(total)/V(1234)/F 4/Rect[10 10 190 90]/DA(/F 50 Tf 0 g)>>"
    form = b"/AcroForm<</Fields[4 0 R]/NeedAppearances true/DR<</Font<</F 5 0 R>>>>>>"
    file = written_pdf(b"/Annots[4 0 R]", field, HELVETICA, catalog=form)
    assert (await reader.read(file)).pages[0].text == "total: 1234"
    (media,) = await reader.render(file)
    assert ink(media) > 2000
    assert np.median(media.pixels[300:420, 40:420], axis=(0, 1)).tolist() == [255, 255, 255]


async def test_a_field_gives_what_it_shows_and_not_what_it_stores(reader):
    widget = b"<</Subtype/Widget/F 4/DA(/F 9 Tf 0 g)/Rect[90 %d 190 %d]%s>>"
    shown = b"BT /F 9 Tf 2 5 Td (12.5%) Tj ET"
    fields = [
        widget % (150, 170, b"/FT/Tx/T(f1)/V(0.125)/AP<</N 8 0 R>>"),
        widget % (110, 130, b"/FT/Ch/Ff 131072/T(plan)/V(2)/Opt[[(1)(Basic)][(2)(Gold)]]"),
        widget % (60, 90, b"/FT/Ch/Ff 2097152/T(days)/V[(Mon)(Wed)]/Opt[(Mon)(Tue)(Wed)]"),
    ]
    file = written_pdf(
        b"/Annots[4 0 R 5 0 R 6 0 R]/Contents 9 0 R/Resources<</Font<</F 7 0 R>>>>",
        *fields,
        HELVETICA,
        stream(shown, b"/Subtype/Form/BBox[0 0 100 20]/Resources<</Font<</F 7 0 R>>>>"),
        stream(b"BT /F 9 Tf 60 156 Td (Rate) Tj ET"),
        catalog=b"/AcroForm<</Fields[4 0 R 5 0 R 6 0 R]/DR<</Font<</F 7 0 R>>>>>>",
    )
    first, *others = (await reader.text(file)).splitlines()
    assert re.fullmatch(r"\W*Rate\W+f1: 12.5%\W*", first)
    assert [line.strip("| ") for line in others[-2:]] == ["plan: Gold", "days: Mon, Wed"]


@pytest.mark.parametrize("size", [(14_400, 14_400), (3, 14_400), (3, 3)])
async def test_a_page_of_any_size_costs_what_the_model_takes(reader, size):
    (media,) = await reader.render(pdf(scene(), size=size))
    assert 0 < media.tokens <= 300
    assert media.pixels.min() < 128
