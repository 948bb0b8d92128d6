"""A bad PDF gets a 4xx that names the cause, and harms nothing else."""

import asyncio
import signal
import sys
import zlib

import pytest
from reportlab.lib.pdfencrypt import StandardEncryption

from beamsplit.errors import InvalidRequest, TooLarge
from beamsplit.media.documents import processes
from beamsplit.settings import MIB
from tests.support.pdfs import pdf, stream, with_page_spoilt, written_pdf
from tests.unit.media.inputs import PARAM, scene

GOOD = pdf("One", "Two", "Three")
EMPTY = written_pdf(b"")
XFA = b"/NeedsRendering true/AcroForm<</Fields[]/XFA 4 0 R>>"
BAD = {
    "encrypted": pdf("Secret", encrypt="password"),
    "damaged or cut short": GOOD[: len(GOOD) // 2],
    # A file that is saved for the web has a trailer at its start, so a part of it still opens.
    "is cut short": written_pdf(b"/Contents 4 0 R") + b"4 0 obj\n<</Length 9000>>" + b" q" * 900,
    "page 2 of the PDF is damaged": EMPTY.replace(b"[3 0 R]/Count 1", b"[3 0 R 9 0 R]/Count 2"),
    "no pages": EMPTY.replace(b"[3 0 R]/Count 1", b"[]/Count 0"),
    "dynamic XFA form": written_pdf(b"", stream(b"<xdp/>"), catalog=XFA),
}


@pytest.fixture
def workers(monkeypatch):
    started, start = asyncio.Queue(), processes.start_worker

    def stopped_at_once(*args, **options):
        worker = start(*args, **options)
        worker.send_signal(signal.SIGSTOP)
        started.put_nowait(worker)
        return worker

    monkeypatch.setattr(processes, "start_worker", stopped_at_once)
    return started


@pytest.mark.parametrize("cause", BAD)
async def test_the_cause_is_named(reader, cause):
    with pytest.raises(InvalidRequest, match=cause) as caught:
        await reader.read(BAD[cause])
    assert caught.value.param == PARAM


TEXT = zlib.compress(b"BT /F 9 Tf (The fee is 500.) Tj ET " * 9)
IMAGE = b"/Subtype/Image/Width 9/Height 9/ColorSpace/DeviceGray/BitsPerComponent 8/Filter/DCTDecode"
CONTENTS = b"/Contents 4 0 R/Resources<</XObject<</I 5 0 R>>>>"
DAMAGED = {
    "overwritten": with_page_spoilt(pdf("The fee is 500.\n" * 30, "Two"), 1),
    "not compressed as it says": written_pdf(CONTENTS, stream(b"junk", b"/Filter/FlateDecode")),
    "cut": written_pdf(CONTENTS, stream(TEXT[:-9], b"/Filter/FlateDecode")),
    "no commands": written_pdf(CONTENTS, stream(bytes(range(128, 256)))),
    "missing": written_pdf(CONTENTS),
    "image missing": written_pdf(CONTENTS, stream(b"200 0 0 200 0 0 cm /I Do")),
    "image": written_pdf(CONTENTS, stream(b"200 0 0 200 0 0 cm /I Do"), stream(b"junk", IMAGE)),
}


@pytest.mark.parametrize("how", DAMAGED)
async def test_a_damaged_page_does_not_pass_for_a_blank_or_a_short_one(reader, how):
    with pytest.raises(InvalidRequest, match="page 1 of the PDF is damaged"):
        await reader.read(DAMAGED[how])


async def test_a_stream_that_lacks_only_its_checksum_is_read(reader):
    file = written_pdf(CONTENTS, stream(TEXT[:-4], b"/Filter/FlateDecode"))
    assert "The fee is 500." in await reader.text(file)


async def test_a_file_that_opens_without_a_password_is_read(reader):
    file = pdf("Open", encrypt=StandardEncryption("", "owner", canModify=0))
    assert (await reader.read(b"junk\n" + file)).pages[0].text == "Open"


async def test_each_limit_is_named(reading):
    with pytest.raises(TooLarge, match="3 pages; the limit is 2"):
        await reading(documents={"max_pages": 2}).read(GOOD)
    with pytest.raises(TooLarge, match="6 characters by page 2; the limit is 5"):
        await reading(documents={"max_characters": 5}).read(GOOD)
    with pytest.raises(TooLarge, match="6 characters; the limit is 5"):
        await reading(documents={"max_characters": 5}).read(b"a text")
    with pytest.raises(TooLarge, match="bytes; the limit is 100"):
        await reading(documents={"max_bytes": 100}).read(GOOD)
    with pytest.raises(TooLarge, match=r"image on page 2 has 4,704 pixels \(84x56\)"):
        await reading(max_pixels=4000).read(pdf("One", scene()))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
async def test_a_file_that_inflates_past_the_cap_on_memory_ends_only_its_worker(reading):
    bomb = stream(zlib.compress(b" " * 150 * MIB, 1), b"/Filter/FlateDecode")
    reader = reading(documents={"memory_bytes": 128 * MIB})
    with pytest.raises(InvalidRequest, match="more memory than the limit of 134,217,728"):
        await reader.read(written_pdf(b"/Contents 4 0 R", bomb))
    assert len((await reader.read(GOOD)).pages) == 3


async def test_a_crash_fails_one_file_and_not_the_one_beside_it(reader, workers):
    crashing = asyncio.create_task(reader.read(EMPTY))
    doomed = await workers.get()
    other = asyncio.create_task(reader.read(GOOD))
    spared = await workers.get()
    doomed.kill()
    with pytest.raises(InvalidRequest, match="stopped its reader"):
        await crashing
    spared.send_signal(signal.SIGCONT)
    assert len((await other).pages) == 3


async def test_a_worker_that_hangs_is_ended_at_the_deadline(reading, workers):
    with pytest.raises(TooLarge, match=r"longer to read than the limit of 0\.05 s"):
        await reading(documents={"timeout_s": 0.05}).read(GOOD + bytes(MIB))
    assert await asyncio.to_thread((await workers.get()).wait) == -signal.SIGKILL


async def test_a_hang_up_ends_the_worker(reader, workers):
    reading = asyncio.create_task(reader.read(GOOD))
    worker = await workers.get()
    reading.cancel()
    assert await asyncio.to_thread(worker.wait) == -signal.SIGKILL


async def test_a_worker_waits_for_the_memory_that_images_share(reader, workers):
    memory = reader.service._memory
    memory.used = memory.total
    reading = asyncio.create_task(reader.read(GOOD))
    for index in range(3):  # Enough turns of the loop and its threads for the PDF to be next.
        await reader.read(b"text %d" % index)
    assert workers.empty()
    memory.used = 1
    memory.release(1)
    (await workers.get()).send_signal(signal.SIGCONT)
    assert memory.used > 0
    await reading
    assert memory.used == 0
