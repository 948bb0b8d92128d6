"""Text files, files at URLs, and repeats."""

import asyncio
import base64

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from beamsplit.errors import InvalidRequest, Unavailable
from beamsplit.media.documents import processes
from tests.support.pdfs import pdf
from tests.unit.media.inputs import data_url, encode, scene

TABLE = "name,price\nCafé,3 €\n"
LOOPBACK = {"allow": ["127.0.0.1"]}


@pytest.fixture
def starts(monkeypatch):
    """One entry for each worker process."""
    started, start = [], processes.start_worker
    monkeypatch.setattr(
        processes,
        "start_worker",
        lambda *args, **options: started.append(1) or start(*args, **options),
    )
    return started


@pytest.fixture
async def site():
    async def answer(request):
        server.requests += 1
        return web.Response(body=server.body, content_type="text/csv", charset=server.charset)

    async with RawTestServer(answer, host="127.0.0.1") as server:
        server.body, server.requests, server.charset = pdf("One", "Two"), 0, None
        server.file = str(server.make_url("/report.pdf"))
        yield server


@pytest.mark.parametrize("charset", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
async def test_a_text_file_is_decoded_by_its_byte_order_mark(reader, charset):
    document = await reader.read(TABLE.replace("\n", "\r\n").encode(charset))
    assert (document.text, document.pages) == (TABLE, ())


@pytest.mark.parametrize("charset", ["utf-16-le", "utf-16-be"])
async def test_bare_base64_that_starts_with_a_slash_is_not_a_path(reader, charset):
    source = base64.b64encode(f"\ufeff{TABLE}".encode(charset)).decode()
    assert source.startswith("/")
    assert (await reader.read(source)).text == TABLE


async def test_lines_may_end_with_a_carriage_return_alone(reader):
    assert (await reader.read(TABLE.replace("\n", "\r").encode())).text == TABLE


@pytest.mark.parametrize(
    ("charset", "served_as"),
    [("cp1252", "windows-1252"), ("utf-16-le", "utf-16le"), ("utf-8", "iso-8859-1")],
)
async def test_a_web_servers_charset_counts_unless_the_text_is_utf_8(
    reading, site, charset, served_as
):
    site.body, site.charset = TABLE.encode(charset), served_as
    document = await reading(fetch=LOOPBACK).read(str(site.make_url("/prices.csv")))
    assert document.text == TABLE


@pytest.mark.parametrize(
    ("text", "charset"),
    [
        ("Café;3,50 €", "cp1252"),
        ("Item,Cost\nTea,£3", "cp1252"),
        ("Name;Price\nThé à la crème;5 €", "cp1252"),
        ("a,b\n" * 60_000 + "Zoë", "cp1252"),
        ("Nazwa;Cena\nŻółć gęślą;3 zł", "cp1250"),
        ("Имя;Цена\nЧай;350", "cp1251"),  # noqa: RUF001
        ("שם,מחיר\nקפה,3", "cp1255"),
        ("名前,価格\nお茶,350", "cp932"),
        ("姓名,价格\n茶叶,350", "gbk"),
        ("이름,가격\n녹차,350", "cp949"),
        (TABLE, "utf-16-le"),
        ("\x1b[31mfailed\x1b[0m ✗", "utf-8"),
        ("", "utf-8"),
    ],
    ids=lambda value: value[:9],
)
async def test_text_needs_no_label(reader, text, charset):
    assert await reader.text(text.encode(charset)) == text


@pytest.mark.parametrize(
    ("text", "charset", "label"),
    [
        (TABLE, "cp1252", "iso-8859-1"),
        (TABLE, "cp1252", "utf-8"),
        (TABLE, "cp1252", "us-ascii"),
        (TABLE, "utf-8", "iso-8859-1"),
        (TABLE, "utf-16", "windows-1252"),
        ("①髙橋", "cp932", "shift_jis"),
        ("20 °C;5 µm", "cp1252", "latin1"),
    ],
)
async def test_a_label_is_taken_as_programs_mean_it(reader, text, charset, label):
    assert await reader.text(data_url(text.encode(charset), f"text/csv;charset={label}")) == text


async def test_a_charset_may_be_named(reader):
    data = TABLE.encode("cp1252")
    assert (await reader.read(data_url(data, "text/csv;charset=windows-1252"))).text == TABLE
    dos = data_url("Größe;Maß".encode("cp850"), "text/csv;charset=cp850")
    assert (await reader.read(dos)).text == "Größe;Maß"
    for charset in ("klingon", "zlib", "punycode"):
        with pytest.raises(InvalidRequest, match=f"charset '{charset}' is not known"):
            await reader.read(data_url(data, f"text/csv;charset={charset}"))


async def test_a_text_that_mentions_the_pdf_header_is_text(reader):
    assert (await reader.read(b"It starts with %PDF-1.7")).text == "It starts with %PDF-1.7"


@pytest.mark.parametrize(
    ("data", "advice"),
    [(encode(scene()), "nor text.*image part"), (b"PK\x03\x04\x14\x00\x06\x00", "cut short")],
    ids=["picture", "workbook"],
)
async def test_other_files_are_refused(reader, data, advice):
    with pytest.raises(InvalidRequest, match=advice):
        await reader.read(data)


async def test_a_sign_in_page_does_not_pass_for_the_pdf(reading, site):
    reader, site.body = reading(fetch=LOOPBACK), b"<html>Sign in</html>"
    assert (await reader.read(site.body)).text
    for source, name in [(f"{site.file}?key=1", None), (site.body, "Report.PDF")]:
        with pytest.raises(InvalidRequest, match=r"named as a PDF but is not one.*<html>"):
            await reader.read(source, name=name)


async def test_a_url_passes_the_fetch_guard_and_is_downloaded_once(reading, site):
    with pytest.raises(InvalidRequest, match="not a public address"):
        await reading().read(site.file)
    assert site.requests == 0
    assert len(await reading(fetch=LOOPBACK).render(site.file)) == 2
    assert site.requests == 1


async def test_a_file_is_known_by_its_bytes_so_only_a_changed_one_is_rendered_again(
    reading, site, starts
):
    reader = reading(fetch=LOOPBACK)
    first = await reader.render(site.file)
    starts.clear()
    same, again = await reader.render(site.body), await reader.render(site.file)
    assert [page.digest for page in again] == [page.digest for page in same]
    assert (first[0].cached, same[0].cached, again[0].cached, starts) == (False, True, True, [])

    pages, site.body = (await reader.read(site.file)).pages, pdf("Changed", "Two")
    with pytest.raises(Unavailable, match="changed while it was read"):
        await reading(fetch=LOOPBACK).render(site.file, room=100, pages=pages)  # Another replica.
    assert (await reader.read(site.file)).pages[0].text == "Changed"


async def test_simultaneous_questions_share_two_workers_for_all_the_pages(reader, starts):
    file = pdf(*map(str, range(10)))
    await asyncio.gather(reader.render(file), reader.render(file))
    assert len(starts) == 2
