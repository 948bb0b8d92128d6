"""Images and clips made on the spot, and the message parts that carry them."""

import base64
import io

import av
import numpy as np
from PIL import Image, ImageDraw


def scene(seed, size=(500, 375)):
    """Smooth random colour, different for each seed."""
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), np.uint8)
    return Image.fromarray(coarse).resize(size, Image.Resampling.BICUBIC)


def disc(colour, size=(640, 480)):
    image = Image.new("RGB", size, "white")
    x, y, radius = size[0] // 2, size[1] // 2, min(size) // 3
    ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), fill=colour)
    return image


def encoded(image, format="PNG", **options):
    buffer = io.BytesIO()
    image.save(buffer, format, **options)
    return buffer.getvalue()


def data_url(content, label="image/png"):
    return f"data:{label};base64,{base64.b64encode(content).decode()}"


def image_part(image, format="PNG", **fields):
    url = data_url(encoded(image, format), f"image/{format.lower()}")
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def lossless_clip(frames, fps):
    buffer = io.BytesIO()
    with av.open(buffer, "w", format="matroska") as container:
        stream = container.add_stream("ffv1", rate=fps)
        (stream.width, stream.height), stream.pix_fmt = frames[0].size, "bgr0"
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return buffer.getvalue()


def asking(text, *parts):
    return [{"role": "user", "content": [*parts, {"type": "text", "text": text}]}]
