"""What a photo and a clip cost in the media tier, beside a full decode and the model's processor.

Run `python -m benchmarks.media`. Times are the process's CPU time, which holds on a busy machine.
"""

import argparse
import asyncio
import base64
import io
import math
import multiprocessing
import re
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import av
import numpy as np
import pybase64
import torch
from PIL import Image

from beamsplit.checkpoint import Checkpoint
from beamsplit.generation import MediaPart
from beamsplit.media.service import MediaService
from beamsplit.processing import build_processor_kwargs
from beamsplit.settings import MIB, MediaSettings, ModelSettings
from tests.tiny import tiny_checkpoint

PHOTO_SIZE = (4032, 3024)
ROOM = 16384
CLIP_FPS = 30


def open_model(kind: str) -> Checkpoint:
    """Tiny weights, but the family's real processor and geometry."""
    folder = tiny_checkpoint(kind)  # type: ignore[no-untyped-call]
    return Checkpoint(ModelSettings(name=kind, source=str(folder)))


def photo(seed: int, scene: Path | None) -> str:
    """A 12 MP JPEG of about 3 MB: detail at every scale, or the given scene, under sensor noise."""
    random = np.random.default_rng(seed)
    width, height = PHOTO_SIZE
    if scene:
        pixels = np.asarray(Image.open(scene).convert("RGB").resize(PHOTO_SIZE), np.float32)
    else:
        pixels = np.full((height, width, 3), 128, np.float32)
        for cell, contrast in [(500, 35), (120, 20), (30, 12), (8, 6)]:
            shape = (height // cell, width // cell)
            layer = random.normal(128, contrast, (*shape, 1))
            layer = layer + random.normal(0, contrast / 3, (*shape, 3))
            smooth = Image.fromarray(layer.clip(0, 255).astype(np.uint8)).resize(PHOTO_SIZE)
            pixels += np.asarray(smooth, np.float32) - 128
    pixels = pixels + 4 * random.standard_normal((height, width, 1), np.float32)
    file = io.BytesIO()
    Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(file, "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


@contextmanager
def cpu_ms(samples: list[float]) -> Iterator[None]:
    start = time.process_time()
    yield
    samples.append(1000 * (time.process_time() - start))


def psnr(ours: torch.Tensor, full: torch.Tensor, std: list[float]) -> float:
    """Of what the model is given, with the processor's normalisation undone."""
    error = (ours - full).reshape(len(ours), 3, -1) * torch.tensor(std)[:, None]
    return -10 * math.log10(error.square().mean())


async def measure_photos(kind: str, photos: list[str]) -> str:
    checkpoint, service = open_model(kind), MediaService(MediaSettings())
    processor, options = checkpoint.processor.image_processor, build_processor_kwargs(checkpoint)
    options.pop("do_sample_frames", None)

    def process(image: Any) -> Any:
        return processor([image], return_tensors="pt", **options)["pixel_values"]

    samples: dict[str, list[float]] = defaultdict(list)
    for url in photos:
        with cpu_ms(samples["full"]):
            image = Image.open(io.BytesIO(pybase64.b64decode(url.partition(",")[2], validate=True)))
            full = process(image)
        with cpu_ms(samples["first"]):
            media = await service.prepare(MediaPart("image", url), checkpoint, ROOM, 1)
        with cpu_ms(samples["replica"]):
            ours = process(media.pixels)
        resent = MediaPart("image", url.encode().decode())
        with cpu_ms(samples["repeat"]):
            await service.prepare(resent, checkpoint, ROOM - 100, 1)
        samples["psnr"].append(psnr(ours, full, processor.image_std))
    await service.close()
    # The first photo pays for loading the processor.
    ms = {name: statistics.median(values[1:]) for name, values in samples.items()}

    def share(name: str, whole: str) -> str:
        return f"{ms[name]:.1f} ms ({ms[name] / ms[whole]:.0%})"

    return (
        f"| {kind} | {ms['full']:.0f} ms | {share('first', 'full')} | {share('replica', 'full')} "
        f"| {share('repeat', 'first')} | {min(samples['psnr']):.1f} dB |"
    )


def write_clip(path: Path, seconds: int) -> None:
    """720p H.264: eight seconds of panning from one keyframe, again and again."""
    texture = np.random.default_rng(0).integers(0, 256, (45, 80, 3), np.uint8)
    scene = np.asarray(Image.fromarray(texture).resize((1280, 720)))
    with av.open(path, "w") as container:
        options = {"preset": "ultrafast", "crf": "30"}
        stream = container.add_stream("libx264", CLIP_FPS, options, width=1280, height=720)
        packets = []
        for index in range(8 * CLIP_FPS):
            frame = av.VideoFrame.from_ndarray(np.roll(scene, 2 * index, axis=1))
            packets += stream.encode(frame)
        packets += stream.encode()
        for index in range(seconds * CLIP_FPS):
            source = packets[index % len(packets)]
            packet = av.Packet(bytes(source))
            packet.stream, packet.is_keyframe = stream, source.is_keyframe
            packet.time_base, packet.pts, packet.dts = source.time_base, index, index
            container.mux(packet)


def memory_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure_clip(path: Path) -> str:
    """Runs in a process of its own, so that memory freed by another clip cannot hide growth."""
    torch.set_num_threads(1)
    checkpoint = open_model("qwen2-vl")
    assert checkpoint.processor
    service = MediaService(MediaSettings(allowed_folders=(path.parent,)))
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = memory_mib("VmRSS")
    spent: list[float] = []
    with cpu_ms(spent):
        media = asyncio.run(service.prepare(MediaPart("video", str(path)), checkpoint, ROOM, 0))
    return (
        f"| {path.stem} s | {path.stat().st_size / MIB:.0f} MiB | {len(media.pixels)} "
        f"| {spent[0] / 1000:.1f} s | {memory_mib('VmHWM') - before:.0f} MiB |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--photos", type=int, default=12, help="how many distinct photos")
    parser.add_argument("--scene", type=Path, help="a real photo to make them from")
    parser.add_argument("--clips", type=int, nargs="*", default=[60, 600], metavar="SECONDS")
    arguments = parser.parse_args()
    torch.set_num_threads(1)

    photos = [photo(seed, arguments.scene) for seed in range(arguments.photos + 1)]
    print(f"Medians over {arguments.photos} JPEGs of 12 MP and {len(photos[0]) * 0.75e-6:.1f} MB\n")
    print(
        "| Model | Full decode and processor | Media tier | Model replica | Repeat | Worst PSNR |"
    )
    print("|---|---|---|---|---|---|")
    for kind in ("qwen2-vl", "llava"):
        print(asyncio.run(measure_photos(kind, photos)))

    print("\n| Clip | File | Frames taken | CPU | Peak memory added |\n|---|---|---|---|---|")
    spawn = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        for seconds in arguments.clips:
            write_clip(path := Path(folder, f"{seconds}.mp4"), seconds)
            with ProcessPoolExecutor(1, spawn) as process:
                print(process.submit(measure_clip, path).result())


if __name__ == "__main__":
    main()
