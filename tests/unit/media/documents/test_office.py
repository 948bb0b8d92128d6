"""An Office file's Markdown says what its program shows."""

import datetime
import io
import struct
import zipfile

import pytest
from docx.shared import Inches
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from beamsplit.errors import InvalidRequest, TooLarge
from beamsplit.settings import MIB
from tests.support.offices import deck_file, with_parts, word_file, workbook_file
from tests.support.pdfs import scanned
from tests.unit.media.inputs import difference, encode, photograph, scene

PNG = encode(scene())
LETTER = word_file("Dear Ada")


def run(text, properties=""):
    return f'<w:r><w:rPr>{properties}</w:rPr><w:t xml:space="preserve">{text}</w:t></w:r>'


def field(data):
    begin = f'<w:r><w:fldChar w:fldCharType="begin"><w:ffData>{data}</w:ffData></w:fldChar></w:r>'
    return begin + '<w:r><w:fldChar w:fldCharType="end"/></w:r>'


RAISED = '<w:vertAlign w:val="superscript"/>'
PARAGRAPHS = {
    "10^{-6}": run("10") + run("-", RAISED) + run("6", RAISED),
    "H_{2}O": run("H") + run("2", '<w:vertAlign w:val="subscript"/>') + run("O"),
    "mc^{2}": run("mc") + run("2", '<w:position w:val="8"/>'),
    "CO_{2}": run("C", '<w:position w:val="1"/>') + run("O") + run("2", '<w:position w:val="-5"/>'),
    "T": run("T", '<w:position w:val="-9"/>'),
    "Due in 60": run("Due in ")
    + "<w:del><w:r><w:delText>30</w:delText></w:r></w:del><w:ins>"
    + run("60")
    + "</w:ins>",
    "Shown": run("Shown", '<w:vanish w:val="0"/>') + run(" secret", "<w:vanish/>"),
    "\ue000 is a private letter": run("\ue000 is a private letter"),
    "1-2": "<w:r><w:t>1</w:t><w:noBreakHyphen/><w:t>2</w:t></w:r>",
    "5 μg": run("5 ") + run("m", '<w:rFonts w:ascii="Symbol"/>') + run("g"),
    "☑ Yes": '<w:r><w:sym w:font="Wingdings" w:char="F0FE"/></w:r>' + run(" Yes"),
    "☒☐": field("<w:checkBox><w:checked/></w:checkBox>") + field("<w:checkBox/>"),
    "Gold": field(
        '<w:ddList><w:result w:val="1"/><w:listEntry w:val="Basic"/><w:listEntry w:val="Gold"/>'
        "</w:ddList>"
    ),
}


async def test_word_paragraphs_read_as_they_look(reader):
    assert (await reader.text(word_file(*PARAGRAPHS.values()))).split("\n\n") == list(PARAGRAPHS)


async def test_word_headers_comments_and_merged_cells(reader):
    def fill(document):
        document.sections[0].header.paragraphs[0].text = "Draft"
        document.sections[0].footer.paragraphs[0].text = "Ref 7"
        document.add_comment(document.add_paragraph("Fee").runs, "Too low", "Bo")
        table = document.add_table(3, 2)
        for place, text in {(0, 0): "Area", (0, 1): "Sales", (1, 1): "1", (2, 1): "2"}.items():
            table.cell(*place).text = text
        table.cell(1, 0).merge(table.cell(2, 0)).text = "North"

    assert await reader.text(word_file(fill)) == (
        "[Header: Draft]\n\nFee [Comment by Bo: Too low]\n\n"
        "| Area | Sales |\n| --- | --- |\n| North | 1 |\n| North | 2 |\n\n[Footer: Ref 7]"
    )


async def test_slides_have_their_numbers_notes_and_charts(reader):
    def first(slide):
        slide.shapes.title.text = "Up 10"
        power = slide.shapes.title.text_frame.paragraphs[0].add_run()
        power.text = "6"
        power.font._element.set("baseline", "30000")
        slide.notes_slide.notes_text_frame.text = "Pause here"

    def second(slide):
        data = CategoryChartData()
        data.categories = ["Q1"]
        data.add_series("Sales", [1.5])
        slide.shapes.add_chart(XL_CHART_TYPE.BAR_CLUSTERED, 0, 0, 9, 9, data)
        slide.element.set("show", "0")

    assert await reader.text(deck_file(first, second)) == (
        "[Slide 1]\n\n## Up 10^{6}\n\n> Speaker notes:\n>\n> Pause here\n\n"
        "[Slide 2, hidden]\n\n|  | Sales |\n| --- | --- |\n| Q1 | 1.5 |"
    )


async def test_cells_read_as_they_are_displayed(reader):
    def fill(workbook, sheet):
        def style(code):
            return workbook.add_format({"num_format": code})

        sheet.write("A2", datetime.date(2024, 3, 1), style("dd/mm/yyyy"))
        sheet.write("B2", 0.125, style("0.0%"))
        sheet.write_formula("C2", "=B2*8000", style('#,##0.00 "€"'), 1000)
        sheet.merge_range("A3:A4", "North", style("@"))
        sheet.merge_range("B3:B4", 7, style("000"))
        sheet.write_rich_string("C3", "m", workbook.add_format({"font_script": 1}), "2")
        sheet.write_formula("C4", "=B3+1", None, "")
        sheet.write("A5", "filtered out")
        sheet.set_row(4, options={"hidden": True})
        sheet.write_comment("B2", "Estimate")
        sheet.insert_textbox("E1", "Unaudited")

    assert (await reader.text(workbook_file("abc", fill=fill))).splitlines() == [
        "| a | b | c |",
        "| --- | --- | --- |",
        "| 2024-03-01 | 12.5% | 1,000.00 € |",
        "| North | 007 | m^{2} |",
        "| North |  | =B3+1 |",
        "| [Comment on B2: Estimate] |  |  |",
        "| [Text box: Unaudited] |  |  |",
        "| [This sheet has hidden rows or columns, left out here.] |  |  |",
    ]


async def test_a_script_s_workbook_keeps_its_currencies_and_shows_no_false_zero(reader):
    def fill(workbook, sheet):
        for column, code in enumerate(["£#,##0", "#,##0.00 €", "[$€-407] 0"]):
            sheet.write(1, column, 1900, workbook.add_format({"num_format": code}))
        sheet.write_formula("D2", "=SUM(A2:C2)")

    text = await reader.text(workbook_file("abcd", fill=fill))
    assert text.splitlines()[-1] == "| £1,900 | 1,900.00 € | € 1900 | =SUM(A2:C2) |"


@pytest.mark.parametrize(
    ("body", "text"),
    [
        (r"Caf\'e9 3 \u8364?", "Café 3 €"),
        (r"10{\super 6} and H\sub 2\nosupersub O", "10^{6} and H_{2}O"),
        (r"x{\super \u945?}", "x^{α}"),  # noqa: RUF001
        (r"Due in {\deleted 30}{\revised 60}\v  secret\v0 .", "Due in 60."),
        (r"{\header\pard Draft\par}Fee", "[Header: Draft]\n\nFee"),
    ],
)
async def test_rtf_reads_as_it_looks(reader, body, text):
    assert await reader.text(rf"{{\rtf1\ansi\ansicpg1252 {body}\par}}".encode()) == text


@pytest.mark.parametrize(
    "file",
    [
        word_file(*[lambda document: document.add_picture(io.BytesIO(PNG))] * 2, "Text"),
        deck_file("Text", lambda slide: slide.shapes.add_picture(io.BytesIO(PNG), 0, 0)),
        workbook_file("a", fill=lambda _, sheet: sheet.insert_image("B2", io.BytesIO(PNG))),
        rb"{\rtf1 Text{\*\shppict{\pict\pngblip %s}}{\nonshppict{\pict 00}}}" % PNG.hex().encode(),
    ],
    ids=["docx", "pptx", "xlsx", "rtf"],
)
async def test_a_picture_is_drawn_once_and_keeps_its_place(reader, file):
    (media,) = await reader.render(file)
    assert difference(media.pixels, scene()) < 2
    document = await reader.read(file)
    assert (document.text.count("\ufffc"), document.pictures[0].is_scan) == (1, False)


async def test_a_picture_that_fills_a_page_is_a_scan(reader):
    def paste(document):
        document.add_picture(io.BytesIO(PNG), Inches(6.5), Inches(9))

    assert (await reader.read(word_file("Amendment", paste))).pictures[0].is_scan


async def test_a_photograph_that_fills_a_slide_is_no_scan(reader):
    def fill_with(picture):
        file = io.BytesIO(encode(picture))
        return lambda slide: slide.shapes.add_picture(file, 0, 0, Inches(10), Inches(7.5))

    document = await reader.read(deck_file(fill_with(photograph()), fill_with(scanned("OWL"))))
    assert [picture.is_scan for picture in document.pictures] == [False, True]


async def test_a_picture_that_cannot_be_drawn_is_named(reader):
    file = word_file(lambda document: document.add_picture(io.BytesIO(PNG)))
    text = await reader.text(with_parts(file, {"word/media/image1.png": b"\x01\0\0\0 EMF"}))
    assert text == "[A picture here is in a format that cannot be shown.]"


def archive(name):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as plain:
        plain.writestr(name, "a")
    return file.getvalue()


BAD = {
    "cut short": LETTER[:-500],
    "'word/document.xml' is missing or is not XML": with_parts(LETTER, {"word/document.xml": "<w"}),
    "an archive": archive("notes.txt"),
    "encrypted": b"\xd0\xcf\x11\xe0" + "EncryptedPackage".encode("utf-16-le"),
    "RTF file is cut short": rb"{\rtf1 {\b The fee",
}


@pytest.mark.parametrize("cause", BAD)
async def test_the_cause_of_a_refusal_is_named(reader, cause):
    with pytest.raises(InvalidRequest, match=cause):
        await reader.read(BAD[cause])


async def test_a_sign_in_page_does_not_pass_for_the_file(reader):
    with pytest.raises(InvalidRequest, match="named as a DOCX but is not one"):
        await reader.read(b"<html>Sign in</html>", name="plan.docx")


async def test_a_zip_bomb_is_refused_whether_or_not_it_states_its_size(reading):
    reader = reading(documents={"memory_bytes": 256 * MIB})
    bomb = with_parts(LETTER, {"word/document.xml": bytes(80 * MIB)})
    with pytest.raises(TooLarge, match=r"unpacks to 8\d,\d+,\d+ bytes; the limit is 67,108,864"):
        await reader.read(bomb)
    with pytest.raises(InvalidRequest, match="damaged"):
        await reader.read(bomb.replace(struct.pack("<I", 80 * MIB), struct.pack("<I", 80)))
    assert await reader.text(LETTER) == "Dear Ada"


async def test_the_limits_of_a_pdf_hold(reading):
    with pytest.raises(TooLarge, match="8 characters; the limit is 5"):
        await reading(documents={"max_characters": 5}).read(LETTER)
    file = word_file(lambda document: document.add_picture(io.BytesIO(PNG)))
    with pytest.raises(TooLarge, match="picture 1: it has 4,704 pixels"):
        await reading(max_pixels=4000).read(file)
    with pytest.raises(TooLarge, match="too large to convert"):
        await reading().read(workbook_file("a", fill=lambda _, sheet: sheet.write("ZZ999999", 1)))
