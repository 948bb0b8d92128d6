"""Reads a clip's display matrix as FFmpeg does."""

import math
from typing import NamedTuple

import av
import numpy as np
from PIL import Image

from beamsplit.media.decode.colour import Pixels


class Display(NamedTuple):
    """How to show a stored frame: tilt it, mirror it, and then rotate it."""

    mirrored: bool = False
    rotations: int = 0
    """Quarter turns anticlockwise."""
    tilt: int = 0
    """Degrees anticlockwise, for an angle that is not a right one."""

    def apply_tilt(self, pixels: Pixels) -> Pixels:
        """The frame keeps its size, so its corners are cut off and black fills the gaps."""
        if not self.tilt:
            return pixels
        return np.array(Image.fromarray(pixels).rotate(self.tilt, Image.Resampling.BILINEAR))


def display_of(frame: av.VideoFrame) -> Display:
    matrix = frame.side_data.get("DISPLAYMATRIX")
    if matrix is None:
        return Display()
    # The stored point (x, y) is shown at (ax + cy, bx + dy), with y growing downwards.
    a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32, 5).tolist()
    if not ((a or c) and (b or d)):
        return Display()
    degrees = round(math.degrees(math.atan2(-b / math.hypot(b, d), a / math.hypot(a, c)))) % 360
    if degrees % 90:
        # FFmpeg mirrors only at right angles, and leaves a frame that is one degree off.
        return Display(tilt=0 if degrees == 359 else degrees)
    mirrored = a * d < b * c
    # Mirroring a frame reverses its x axis, which the angle counts as half a turn.
    return Display(mirrored, (degrees // 90 + 2 * mirrored) % 4)
