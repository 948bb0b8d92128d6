"""One report, saved by LibreOffice in each format, gives a model the same facts."""

import base64
import re
import shutil
import subprocess

import pytest

from tests.inprocess import serving
from tests.pictures import asking, encoded, scene
from tests.scripted import scripted_model
from tests.support.pdfs import file_part
from tests.tiny import tiny_checkpoint

PREFIXES = {"office": "office", "text": "text", "style": "style", "table": "table"}
PREFIXES |= {"draw": "drawing", "fo": "xsl-fo-compatible", "svg": "svg-compatible"}
STYLES = """
<style:style style:name="up" style:family="text">
  <style:text-properties style:text-position="super 58%"/></style:style>
<style:style style:name="down" style:family="text">
  <style:text-properties style:text-position="sub 58%"/></style:style>
<style:style style:name="right" style:family="paragraph">
  <style:paragraph-properties fo:text-align="end"/></style:style>
<style:style style:name="rtl" style:family="paragraph">
  <style:paragraph-properties style:writing-mode="rl-tb"/></style:style>
<style:style style:name="column" style:family="table-column">
  <style:table-column-properties style:column-width="4cm"/></style:style>
"""
HEBREW = "המחיר הוא 1,250 שקלים (כולל מס) היום"
LINES = [
    '<text:p>Café sales: 83,190,556<text:span text:style-name="up">2</text:span> €</text:p>',
    '<text:p>10<text:span text:style-name="up">6</text:span> litres of '
    'H<text:span text:style-name="down">2</text:span>O</text:p>',
    f'<text:p text:style-name="rtl">{HEBREW}</text:p>',
]
FACTS = ["Café sales: 83,190,556^{2} €", "10^{6} litres of H_{2}O", HEBREW]
TABLE = [
    ["Date", "Detail", "Paid out", "Paid in"],
    ["1 May", "Rent", "900", ""],
    ["2 May", "Salary", "", "900"],
    ["3 May", "", "12", "7"],
]
SAVED = {
    "text": ["docx", "odt", "rtf", "pdf"],
    "presentation": ["pptx", "odp", "pdf"],
    "spreadsheet": ["xlsx", "ods", "pdf"],
}


def cell(text):
    if text.startswith("<"):
        return f'<table:table-cell table:number-columns-spanned="4">{text}</table:table-cell>'
    if not text.isdigit():
        return f"<table:table-cell><text:p>{text}</text:p></table:table-cell>"
    return (
        f'<table:table-cell office:value-type="float" office:value="{text}">'
        f'<text:p text:style-name="right">{text}</text:p></table:table-cell>'
    )


def table(rows):
    columns = '<table:table-column table:style-name="column"/>' * len(TABLE[0])
    cells = (f"<table:table-row>{''.join(map(cell, row))}</table:table-row>" for row in rows)
    return f"<table:table>{columns}{''.join(cells)}</table:table>"


def frame(content, top, width=16):
    place = f'svg:x="1cm" svg:y="{top}cm" svg:width="{width}cm" svg:height="3cm"'
    return f"<draw:frame {place}>{content}</draw:frame>"


def report(kind):
    """As flat OpenDocument, for Writer, Impress or Calc."""
    data = base64.b64encode(encoded(scene(0, (56, 56)))).decode()
    image = f"<draw:image><office:binary-data>{data}</office:binary-data></draw:image>"
    picture, lines = frame(image, 11, 3), "".join(LINES)
    box = frame(f"<draw:text-box>{lines}</draw:text-box>", 1)
    body = {
        "text": f"{lines}{table(TABLE)}<text:p>{picture}</text:p>",
        "presentation": f"<draw:page>{box}{frame(table(TABLE), 5)}{picture}</draw:page>",
        "spreadsheet": table([*([line] for line in LINES), *TABLE, [picture]]),
    }[kind]
    names = (
        f'xmlns:{k}="urn:oasis:names:tc:opendocument:xmlns:{v}:1.0"' for k, v in PREFIXES.items()
    )
    return (
        f'<?xml version="1.0" encoding="UTF-8"?><office:document {" ".join(names)} '
        f'office:version="1.3" office:mimetype="application/vnd.oasis.opendocument.{kind}">'
        f"<office:automatic-styles>{STYLES}</office:automatic-styles>"
        f"<office:body><office:{kind}>{body}</office:{kind}></office:body></office:document>"
    )


@pytest.fixture(scope="module")
def save(tmp_path_factory):
    if not (program := shutil.which("soffice")):
        pytest.skip("LibreOffice's soffice is not on PATH")
    folder = tmp_path_factory.mktemp("office")

    def save(kind, format):
        source = folder / f"{kind}.fod{kind[0]}"
        source.write_text(report(kind))
        profile = f"-env:UserInstallation={folder.as_uri()}/profile"
        command = [program, profile, "--headless", "--convert-to", format, source]
        subprocess.run(command, cwd=folder, check=True, capture_output=True)
        return source.with_suffix(f".{format}").read_bytes()

    return save


@pytest.fixture(scope="module")
def server():
    eyes = scripted_model("eyes", source=str(tiny_checkpoint("qwen2-vl")))
    with serving({"models": [scripted_model("text"), eyes]}) as endpoint:
        yield endpoint


def read(server, file, format, model):
    part = file_part(file, f"report.{format}", "application/octet-stream")
    answer = server.send("/tokenize", {"model": model, "messages": asking("?", part)})
    assert answer.status == 200, answer.text
    return answer.json


@pytest.mark.parametrize(("kind", "format"), [(k, f) for k, each in SAVED.items() for f in each])
def test_each_format_gives_the_same_facts(server, save, kind, format):
    file = save(kind, format)
    prompt = read(server, file, format, "text")["prompt"]
    assert [fact for fact in FACTS if fact not in prompt] == []
    lines = re.findall(r"^\| (?:Date|\d May) .*", prompt, re.MULTILINE)
    assert [[text.strip() for text in line.split("|")[1:-1]] for line in lines] == TABLE
    assert len(read(server, file, format, "eyes")["media_tokens"]) == 1


@pytest.mark.parametrize(("kind", "format"), [("text", "doc"), ("presentation", "ppt")])
def test_an_old_format_is_refused_with_what_to_save_it_as(server, save, kind, format):
    part = file_part(save(kind, format), f"report.{format}")
    answer = server.chat(model="text", messages=asking("?", part))
    assert f"save it as .{format}x or PDF" in answer.error["message"]


def test_an_old_workbook_keeps_its_columns(server, save):
    prompt = read(server, save("spreadsheet", "xls"), "xls", "text")["prompt"]
    assert "| 2 May | Salary |  | 900 |" in prompt
