"""Office files made on the spot, by the libraries that scripts write them with."""

import io
import zipfile

import docx
import pptx
import xlsxwriter
from docx.oxml import parse_xml

WORD = 'xmlns:w="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'


def word_file(*blocks):
    """Each block is a paragraph's text, its XML, or a function that adds to the document."""
    document = docx.Document()
    for block in blocks:
        if callable(block):
            block(document)
        elif block.startswith("<w:"):
            document.element.body.insert(-1, parse_xml(f"<w:p {WORD}>{block}</w:p>"))
        else:
            document.add_paragraph(block)
    document.save(file := io.BytesIO())
    return file.getvalue()


def deck_file(*slides):
    """Each slide is its title, or a function that fills a slide that has only a title's place."""
    deck = pptx.Presentation()
    for content in slides:
        slide = deck.slides.add_slide(deck.slide_layouts[5])
        if callable(content):
            content(slide)
        else:
            slide.shapes.title.text = content
    deck.save(file := io.BytesIO())
    return file.getvalue()


def workbook_file(*rows, fill=None):
    """`fill` is given the workbook and its sheet, once that has the rows."""
    with xlsxwriter.Workbook(file := io.BytesIO(), {"in_memory": True}) as workbook:
        sheet = workbook.add_worksheet("Accounts")
        for number, row in enumerate(rows):
            sheet.write_row(number, 0, row)
        if fill:
            fill(workbook, sheet)
    return file.getvalue()


def with_parts(file, parts):
    """The archive with these parts added or replaced."""
    with zipfile.ZipFile(io.BytesIO(file)) as old:
        contents = {name: old.read(name) for name in old.namelist()} | parts
    with zipfile.ZipFile(
        new := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as archive:
        for name, data in contents.items():
            archive.writestr(name, data)
    return new.getvalue()
