"""Makes the images, clips and models that the media tests use."""

import base64
import functools
import io
import json
import struct
import zlib

import av
import numpy as np
from PIL import Image

from beamsplit.checkpoint import Checkpoint
from beamsplit.processing import build_processor_inputs, build_processor_kwargs
from beamsplit.settings import ModelSettings
from tests.tiny import tiny_checkpoint

PARAM = "messages[0].content[1]"


def model(kind="qwen2-vl", **settings):
    return _model(kind, json.dumps(settings))


@functools.cache
def _model(kind, settings):
    source = kind if "/" in kind else str(tiny_checkpoint(kind))
    stated = {"name": "tiny", "source": source, "engine": "transformers"} | json.loads(settings)
    checkpoint = Checkpoint(ModelSettings(**stated))
    if settings != "{}":  # Loading one takes most of a second.
        checkpoint.processor = model(kind).processor
    return checkpoint


def process(checkpoint, *media):
    """What the model's real processor makes of a prompt of nothing but these."""
    processor = checkpoint.processor
    text = "".join(getattr(processor, f"{item.kind}_token") for item in media)
    return processor(
        text=[text],
        add_special_tokens=False,
        return_tensors="pt",
        **build_processor_inputs(media),
        **build_processor_kwargs(checkpoint),
    )


def scene(height=56, width=84):
    """Smooth, and unlike any turn or mirror image of itself."""
    corners = np.array([[[250, 20, 20], [20, 200, 20]], [[20, 20, 250], [240, 240, 40]]], np.uint8)
    return Image.fromarray(corners).resize((width, height), Image.Resampling.BILINEAR)


def photograph():
    """Has detail at every scale, as a landscape does."""
    random = np.random.default_rng(0)
    layers = [Image.fromarray(random.random((n, n), np.float32)) for n in (6, 20, 60, 200)]
    total = sum(np.asarray(layer.resize((600, 600), Image.Resampling.BICUBIC)) for layer in layers)
    return Image.fromarray((total * 100 - 70).clip(0, 255).astype(np.uint8))


def encode(image, format="PNG", **options):
    file = io.BytesIO()
    image.save(file, format, **options)
    return file.getvalue()


def data_url(content, label="image/png"):
    data = encode(content) if isinstance(content, Image.Image) else content
    return f"data:{label};base64,{base64.b64encode(data).decode()}"


def difference(pixels, expected):
    return np.abs(np.asarray(pixels, int) - np.asarray(expected, int)).mean()


def numbered(index):
    """A frame that spells its index in twelve black or white bars."""
    bars = np.array([255 * (index >> bit & 1) for bit in range(12)], np.uint8)
    return np.broadcast_to(bars.repeat(14)[None, :, None], (56, 168, 3)).copy()


def numbers(media):
    return [
        sum(int(frame[28, 14 * bit + 7, 0] > 127) << bit for bit in range(12))
        for frame in media.pixels
    ]


def movie(frames, fps=10, format="mp4", codec="libx264", times=None, prepare=None, **options):
    file = io.BytesIO()
    with av.open(file, "w", format, container_options=options.pop("container", {})) as container:
        stream = container.add_stream(codec, fps, options=options)
        for index, pixels in enumerate(map(np.asarray, frames)):
            if index == 0:
                stream.height, stream.width = pixels.shape[:2]
                if prepare:
                    prepare(stream)
            frame = av.VideoFrame.from_ndarray(pixels)
            frame.pts = times[index] if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return file.getvalue()


def counting_movie(count, **options):
    return data_url(movie(map(numbered, range(count)), **options), "video/mp4")


def png(width, height, depth=8, chunks=None):
    """A grey PNG that declares any size, whatever data it holds."""
    header = struct.pack(">IIBBBBB", width, height, depth, 0, 0, 0, 0)
    body = chunks or [(b"IDAT", zlib.compress(bytes(64)))]
    return b"\x89PNG\r\n\x1a\n" + b"".join(
        struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))
        for name, data in [(b"IHDR", header), *body, (b"IEND", b"")]
    )
