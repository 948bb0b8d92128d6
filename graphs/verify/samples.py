"""A photo and a clip, drawn here so that the command needs no files."""

import base64
import io
from functools import cache

import av
from PIL import Image, ImageDraw

WIDTH, HEIGHT = 448, 336
FRAMES, FPS = 8, 4


@cache
def make_photo() -> str:
    """A red ball on grass, as a data URL."""
    file = io.BytesIO()
    _draw_scene(WIDTH // 2).save(file, "JPEG")
    return _to_data_url("image/jpeg", file)


@cache
def make_clip() -> str:
    """The ball rolling from left to right, as a data URL."""
    file = io.BytesIO()
    with av.open(file, "w", format="mp4") as container:
        stream = container.add_stream("h264", rate=FPS)
        stream.width, stream.height = WIDTH, HEIGHT
        for step in range(1, FRAMES + 1):
            pixels = _draw_scene(WIDTH * step // (FRAMES + 1)).tobytes()
            frame = av.VideoFrame(WIDTH, HEIGHT, "rgb24")
            frame.planes[0].update(pixels)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return _to_data_url("video/mp4", file)


def _draw_scene(ball_x: int) -> Image.Image:
    image = Image.new("RGB", (WIDTH, HEIGHT), "skyblue")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, HEIGHT * 2 // 3, WIDTH, HEIGHT), "forestgreen")
    draw.circle((ball_x, HEIGHT * 3 // 5), HEIGHT // 5, "red")
    return image


def _to_data_url(media_type: str, file: io.BytesIO) -> str:
    return f"data:{media_type};base64,{base64.b64encode(file.getvalue()).decode()}"
