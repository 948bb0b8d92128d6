"""What a PDF costs in the media tier, as its pages grow tenfold and when it is asked about again.

Run `python -m benchmarks.documents`, on Linux. CPU time includes the worker processes.
`--against CHECKOUT` also times how long another checkout takes to read the same PDFs' text.
"""

import argparse
import asyncio
import io
import json
import os
import resource
import statistics
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import psutil
import pybase64
from PIL import Image, ImageDraw
from reportlab import platypus

from beamsplit.generation import MediaPart
from beamsplit.media.service import MediaService
from beamsplit.settings import MIB, MediaSettings
from benchmarks.media import ROOM, open_model
from tests.support.pdfs import pdf

PAGES = (6, 60)
TEXT_PAGES = (20, 200)
RUNS = 3


def words(seed: int) -> str:
    letters = np.random.default_rng(seed).choice(list("etaoinshrdlu   "), (45, 80))
    return "\n".join(map("".join, letters))


def document(kind: str, pages: int) -> str:
    """Pages of 45 lines: as text, or as a grey JPEG at 200 dots an inch."""
    if kind == "text":
        data = pdf(*map(words, range(pages)))  # type: ignore[no-untyped-call]
    else:
        sheets = [Image.new("L", (1700, 2200), 245) for _ in range(pages)]
        for seed, sheet in enumerate(sheets):
            ImageDraw.Draw(sheet).text((200, 200), words(seed), 20, font_size=32)
        with TemporaryDirectory() as folder:
            path = Path(folder, "scan.pdf")
            sheets[0].save(path, save_all=True, append_images=sheets[1:], resolution=200)
            data = path.read_bytes()
    return f"data:application/pdf;base64,{pybase64.b64encode_as_string(data)}"


def typeset(kind: str, pages: int) -> bytes:
    """Full pages: of paragraphs with a bold word and a footnote mark in each, or of a ledger."""
    story = []
    for seed in range(pages):
        lines = words(seed).splitlines()
        if kind == "prose":
            for at in range(0, len(lines), 9):
                text = " ".join(lines[at + 1 : at + 9])
                story.append(platypus.Paragraph(f"<b>Note</b> {text}<super>1</super> {lines[at]}"))
        else:
            amounts = (["12.50", ""], ["", "900"])
            rows = [[f"{n} May", lines[n][:25], *amounts[n % 2], f"{n * seed}"] for n in range(36)]
            story.append(platypus.Table([["Date", "Detail", "Out", "In", "Balance"], *rows]))
        story.append(platypus.PageBreak())
    platypus.SimpleDocTemplate(file := io.BytesIO()).build(story)
    return file.getvalue()


def cpu_s() -> float:
    return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])


async def time_reading(path: Path) -> float:
    """CPU seconds for the text alone, which is all that a text model needs."""
    service = MediaService(MediaSettings(cache_bytes=0, allowed_folders=(path.parent,)))
    runs = []
    for _ in range(RUNS):
        started = cpu_s()
        await service.read(MediaPart("document", str(path)))
        runs.append(cpu_s() - started)
    await service.close()
    return statistics.median(runs)


def time_checkout(checkout: Path, paths: list[Path]) -> list[float]:
    """Runs this file on that checkout's code."""
    command = [sys.executable, "-P", __file__, "--json", *map(str, paths)]
    environment = os.environ | {"PYTHONPATH": str(checkout.resolve())}
    return list(json.loads(subprocess.check_output(command, cwd=checkout, env=environment)))


def compare_reading(own: list[Path], against: Path | None) -> None:
    with TemporaryDirectory() as folder:
        paths = []
        for kind in ("prose", "table"):
            for pages in TEXT_PAGES:
                paths.append(Path(folder, f"{kind}, {pages} pages"))
                paths[-1].write_bytes(typeset(kind, pages))
        paths += own
        others = time_checkout(against, paths) if against else []
        print("| PDF | CPU to read |" + " Other checkout | Ratio |" * bool(others))
        print("|---|---|" + "---|---|" * bool(others))
        for at, path in enumerate(paths):
            cpu = asyncio.run(time_reading(path))
            ratio = f" {others[at]:.2f} s | {cpu / others[at]:.2f} |" if others else ""
            print(f"| {path.name} | {cpu:.2f} s |{ratio}")


async def watch_workers(peaks: list[int]) -> None:
    while True:
        for worker in psutil.Process().children():
            with suppress(psutil.Error):
                if "beamsplit.media.documents.worker" in worker.cmdline():
                    peaks.append(worker.memory_info().rss)
        await asyncio.sleep(0.02)


async def ask(service: MediaService, source: str, checkpoint: Any) -> tuple[float, float, int]:
    """Seconds, CPU seconds, and the bytes of the pages' pixels."""
    started, cpu = time.perf_counter(), cpu_s()
    part = MediaPart("document", source)
    parts = [replace(part, kind="image", page=page) for page in (await service.read(part)).pages]
    media = await service.render(parts, checkpoint, [ROOM] * len(parts), len(parts))
    pixels = sum(item.pixels.nbytes for item in media)
    return time.perf_counter() - started, cpu_s() - cpu, pixels


async def measure(kind: str, pages: int, checkpoint: Any) -> str:
    source, runs, peaks = document(kind, pages), [], [0]
    for run in range(RUNS + 1):
        service = MediaService(MediaSettings())
        await service.load(checkpoint)
        if run:
            first = await ask(service, source, checkpoint)
            runs.append((*first, (await ask(service, source, checkpoint))[0]))
        else:  # Watching costs CPU, so it has a run of its own.
            watching = asyncio.create_task(watch_workers(peaks))
            await ask(service, source, checkpoint)
            watching.cancel()
        await service.close()
    seconds, cpu, pixels, again = map(statistics.median, zip(*runs, strict=True))
    return (
        f"| {kind}, {pages} pages | {len(source) * 0.75 / MIB:.1f} MiB | {seconds:.2f} s "
        f"| {cpu:.2f} s | {max(peaks) / MIB:.0f} MiB | {pixels / MIB:.0f} MiB "
        f"| {again * 1000:.0f} ms |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", nargs="*", type=Path, help="PDFs of your own, to time as well")
    parser.add_argument("--against", type=Path, metavar="CHECKOUT")
    parser.add_argument("--json", action="store_true", help="print only the files' times")
    arguments = parser.parse_args()
    files = [path.resolve() for path in arguments.files]
    if arguments.json:
        print(json.dumps([asyncio.run(time_reading(path)) for path in files]))
        return
    compare_reading(files, arguments.against)
    checkpoint = open_model("qwen2-vl")
    print("\n| PDF | File | Time | CPU | Worker's peak memory | Pixels | Second question |")
    print("|---|---|---|---|---|---|---|")
    for kind in ("text", "scan"):
        for pages in PAGES:
            print(asyncio.run(measure(kind, pages, checkpoint)))


if __name__ == "__main__":
    main()
