"""A clip looks as the `ffmpeg` program shows it, for every display matrix and pixel format."""

import io
import math
import shutil
import subprocess

import pytest
from PIL import Image

from beamsplit.media.decode.video import open_clip
from beamsplit.media.plans import Plan
from beamsplit.settings import MediaSettings
from tests.unit.media.inputs import difference, movie, scene

pytestmark = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="ffmpeg is not installed")

FORMATS = [
    *(("libx264", name) for name in ("yuv420p", "yuvj420p", "yuv422p", "yuv444p", "gray")),
    *(("libx264", name) for name in ("yuv420p10le", "yuv422p10le")),
    *(("ffv1", name) for name in ("bgr0", "bgra", "gbrp12le", "gray16le", "yuv410p", "yuv411p")),
    *(("ffv1", name) for name in ("yuv440p", "yuva420p", "ya8", "rgb48le")),
    ("mjpeg", "yuvj422p"),
    ("prores_ks", "yuv422p10le"),
    ("prores_ks", "yuva444p10le"),
]
ANGLES = (0, 90, 180, 270, 30, 200, 1, -1, 89)


def check(path, codec="libx264", matrix=(1, 0, 0, 1), **tags):
    def prepare(stream):
        for name, value in tags.items():
            setattr(stream.codec_context, name, value)
        a, b, c, d = (round(entry * 2**16) for entry in matrix)
        stream.set_display_matrix([a, b, 0, c, d, 0, 0, 0, 2**30])

    container = "mp4" if codec == "ffv1" else "mov"
    path.write_bytes(movie([scene(96, 160)] * 2, format=container, codec=codec, prepare=prepare))
    command = ["ffmpeg", "-v", "error", "-i", path, "-frames:v", "1", "-pix_fmt", "rgb24"]
    frame = subprocess.check_output([*command, "-f", "image2pipe", "-c:v", "png", "-"])
    expected = Image.open(io.BytesIO(frame))
    with path.open("rb") as file:
        clip = open_clip(file, MediaSettings())
        size = clip.header.size
        assert size == (expected.height, expected.width)
        assert difference(clip.render(Plan(size, size, 1))[0], expected) < 4


@pytest.mark.parametrize("flips", [(1, 1), (-1, 1), (1, -1)])
@pytest.mark.parametrize("degrees", ANGLES)
def test_every_matrix(tmp_path, degrees, flips):
    cos, sin = math.cos(math.radians(degrees)), math.sin(math.radians(degrees))
    x, y = flips
    check(tmp_path / "clip.mov", matrix=(x * cos, y * -sin, x * sin, y * cos))


def test_a_matrix_of_zeros_changes_nothing(tmp_path):
    check(tmp_path / "clip.mov", matrix=(0, 0, 0, 0))


@pytest.mark.parametrize(("codec", "pix_fmt"), FORMATS)
def test_every_pixel_format_mirrored_and_turned(tmp_path, codec, pix_fmt):
    check(tmp_path / "clip.mov", codec, (0, 1, 1, 0), pix_fmt=pix_fmt)


@pytest.mark.parametrize("color_range", [1, 2], ids=["limited", "full"])
@pytest.mark.parametrize("colorspace", [1, 6, 9], ids=["BT.709", "BT.601", "BT.2020"])
@pytest.mark.parametrize("pix_fmt", ["yuv420p", "yuv420p10le"])
def test_every_colour_space_and_range(tmp_path, pix_fmt, colorspace, color_range):
    check(tmp_path / "clip.mov", pix_fmt=pix_fmt, colorspace=colorspace, color_range=color_range)
