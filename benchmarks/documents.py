"""What a PDF costs in the media tier, as its pages grow tenfold and when it is asked about again.

Run `python -m benchmarks.documents`, on Linux. CPU time includes the worker processes.
"""

import asyncio
import os
import statistics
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

from beamsplit.generation import MediaPart
from beamsplit.media.service import MediaService
from beamsplit.settings import MIB, MediaSettings
from benchmarks.media import ROOM, open_model
from tests.pdfs import pdf

PAGES = (6, 60)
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


async def watch_workers(peaks: list[int]) -> None:
    while True:
        for worker in psutil.Process().children():
            with suppress(psutil.Error):
                if "beamsplit.media.documents.worker" in worker.cmdline():
                    peaks.append(worker.memory_info().rss)
        await asyncio.sleep(0.02)


async def ask(service: MediaService, source: str, checkpoint: Any) -> tuple[float, float, int]:
    """Seconds, CPU seconds, and the bytes of the pages' pixels."""
    started, cpu = time.perf_counter(), sum(os.times()[:4])
    part = MediaPart("document", source)
    parts = [replace(part, kind="image", page=page) for page in (await service.read(part)).pages]
    media = await service.render(parts, checkpoint, [ROOM] * len(parts), len(parts))
    pixels = sum(item.pixels.nbytes for item in media)
    return time.perf_counter() - started, sum(os.times()[:4]) - cpu, pixels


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
    checkpoint = open_model("qwen2-vl")
    print("| PDF | File | Time | CPU | Worker's peak memory | Pixels | Second question |")
    print("|---|---|---|---|---|---|---|")
    for kind in ("text", "scan"):
        for pages in PAGES:
            print(asyncio.run(measure(kind, pages, checkpoint)))


if __name__ == "__main__":
    main()
