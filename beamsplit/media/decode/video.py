"""Samples frames from a clip, holding only those frames in memory."""

import itertools
import time
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import av
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from beamsplit.errors import InvalidRequest, TooLarge, quote
from beamsplit.media.decode.colour import Pixels, flatten
from beamsplit.media.decode.display import display_of
from beamsplit.media.decode.images import NotAnImage, Picture, centre, check_size, scale
from beamsplit.media.plans import Header, Plan, Size
from beamsplit.settings import MediaSettings

# FFmpeg also reads playlists and scripts, which name other files and addresses.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv"
DECODERS = "h264,hevc,vp8,vp9,libdav1d,mpeg4,mpeg2video,mpeg1video,h263,flv,mjpeg,prores,ffv1"
# WebM keeps transparency in a second stream beside each frame, which only libvpx decodes.
ALPHA_DECODERS = {"vp8": "libvpx", "vp9": "libvpx-vp9"}
DEFAULT_FRAME_S = 0.1
# In a clip with more frames than this, a nearby keyframe replaces the exact frame.
EXACT_UP_TO_FRAMES = 900
MAX_FRAMES = 2_000_000
# Left alone, FFmpeg would take every core of the node.
CODEC_THREADS = 4


class Deadline:
    """Threads cannot be stopped from outside, so decoding loops check this."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._end = time.monotonic() + seconds

    def check(self) -> None:
        if time.monotonic() > self._end:
            raise TooLarge(
                f"the clip takes longer to decode than the limit of {self._seconds:g} s; "
                "send a shorter or smaller one"
            )


def open_clip(file: IO[bytes], settings: MediaSettings) -> "Animation | Movie":
    deadline = Deadline(settings.video_timeout_s)
    try:
        picture = Picture(file, settings.max_pixels)
    except NotAnImage:
        return Movie(file, settings.max_pixels, deadline)
    return Animation(picture, deadline)


def open_container(file: IO[bytes], max_pixels: int) -> av.container.InputContainer:
    file.seek(0)
    options = {"format_whitelist": CONTAINERS, "codec_whitelist": DECODERS}
    options |= {"protocol_whitelist": "none", **_limit_pixels(max_pixels)}
    return av.open(file, "r", options=options, metadata_errors="ignore")


def _limit_pixels(max_pixels: int) -> dict[str, str]:
    return {"max_pixels": str(min(max_pixels, 2**31 - 1))}


def check_length(clip: Header, settings: MediaSettings) -> None:
    """Refuses a clip that is too long.

    Qwen2.5-VL turns seconds into token positions, and an engine's positions are limited."""
    if clip.seconds > settings.max_video_s:
        raise TooLarge(f"it lasts {clip.seconds:g} s; the limit is {settings.max_video_s:g} s")


def spread(total: int, count: int) -> list[int]:
    """Picks evenly spaced indices, from the first to the last."""
    return [round(index) for index in np.linspace(0, total - 1, count)]


def sample_times(times: NDArray[Any], count: int) -> NDArray[np.intp]:
    """Picks frames by time and not by index, because screen recordings have uneven frames."""
    if count == len(times):
        return np.arange(count)
    moments = np.linspace(times[0], times[-1], count)
    half_frame = np.median(np.diff(times)) / 2
    return np.asarray(np.searchsorted(times[1:], moments + half_frame, side="right"))


class Animation:
    """The frames of a GIF, WebP, PNG, AVIF or other file that Pillow reads."""

    def __init__(self, picture: Picture, deadline: Deadline) -> None:
        self._picture, self._deadline = picture, deadline
        with picture.decoding():
            # Some formats reveal how long a frame lasts only once it is decoded.
            durations = [self._measure_frame_seconds() for _ in self._walk()]
        self._times = np.cumsum([0, *durations[:-1]])
        self.header = Header(picture.header.size, len(durations), sum(durations))

    def render(self, plan: Plan) -> Pixels:
        wanted = sample_times(self._times, plan.frames)
        frames = np.empty((plan.frames, *plan.canvas, 3), np.uint8)
        with self._picture.decoding():
            for index in self._walk():
                if index in wanted:
                    frames[wanted == index] = self._picture.render_frame(plan)
        return frames

    def _walk(self) -> Iterator[int]:
        for index in itertools.count():  # Asking for `n_frames` would scan with no deadline.
            self._deadline.check()
            try:
                self._picture.image.seek(index)
            except EOFError:
                return
            self._picture.check_size()
            self._picture.load()
            yield index

    def _measure_frame_seconds(self) -> float:
        return float(self._picture.image.info.get("duration") or 0) / 1000 or DEFAULT_FRAME_S


class Movie:
    """A video file. Reading packets is cheap, so it indexes them all first and never seeks.

    This also works for browsers' recordings, whose header gives no length.
    """

    def __init__(self, file: IO[bytes], max_pixels: int, deadline: Deadline) -> None:
        self._file, self._max_pixels, self._deadline = file, max_pixels, deadline
        stamps, is_key, is_shown = array("q"), array("b"), array("b")
        first = None
        with self._open() as stream:
            for packet in self._read_packets(stream):
                stamps.append(packet.pts or 0)
                is_key.append(packet.is_keyframe)
                is_shown.append(not packet.is_discard)
                first = first or next(iter(packet.decode()), None)
            first = first or next(iter(stream.decode(None)), None)
            if first is None or not any(is_shown):
                raise InvalidRequest("the clip has no frames")
            self._display = display_of(first)
            width = round(first.width * (stream.sample_aspect_ratio or 1))
            size, tick_s = Size(first.height, width), float(stream.time_base or 0)
        check_size(size, max_pixels)
        # `_shown` and `_keys` hold packet numbers, in the order of display.
        self._stamps = np.asarray(stamps)
        order = np.argsort(self._stamps, kind="stable")
        self._shown = order[np.asarray(is_shown, bool)[order]]
        self._keys = order[np.asarray(is_key, bool)[order]]
        count = len(self._shown)
        frame_s = float(np.ptp(self._stamps[self._shown])) * tick_s / max(1, count - 1)
        seconds = count * (frame_s or DEFAULT_FRAME_S)
        self.header = Header(size.rotate() if self._display.rotations % 2 else size, count, seconds)

    def render(self, plan: Plan) -> Pixels:
        wanted = self._choose(plan.frames)
        stamps = self._stamps[wanted]
        frames = np.empty((plan.frames, *plan.canvas, 3), np.uint8)
        found = np.zeros(plan.frames, bool)
        with self._open() as stream:
            for frame in self._decode(stream, self._find_needed(wanted)):
                if (matches := stamps == frame.pts).any():
                    frames[matches] = self._display_frame(frame, plan)
                    found |= matches
        if not found.any():
            raise InvalidRequest("the clip is damaged: none of its frames can be decoded")
        # A clip cut out of a stream starts with frames that refer to what was cut off.
        present = np.flatnonzero(found)
        for at in np.flatnonzero(~found):
            frames[at] = frames[present[np.abs(present - at).argmin()]]
        return frames

    def _display_frame(self, frame: av.VideoFrame, plan: Plan) -> Pixels:
        display = self._display
        has_alpha = any(component.is_alpha for component in frame.format.components)
        stored = frame.to_ndarray(format="rgba" if has_alpha else "rgb24", threads=1)
        opaque = np.array(flatten(Image.fromarray(stored))) if has_alpha else stored
        pixels = display.apply_tilt(np.asarray(opaque, np.uint8))
        return centre(scale(pixels, plan.size, display.mirrored, display.rotations), plan.canvas)

    def _choose(self, count: int) -> NDArray[np.intp]:
        times = self._stamps[self._shown]
        wanted: NDArray[np.intp] = self._shown[sample_times(times, count)]
        keys = self._keys[np.isin(self._keys, self._shown)]
        if len(times) > EXACT_UP_TO_FRAMES and len(keys):
            reach = (times[-1] - times[0]) / count / 2
            for at, position in enumerate(wanted):
                distances = np.abs(self._stamps[keys] - self._stamps[position])
                if distances.min() < reach:
                    wanted[at] = keys[distances.argmin()]
        return wanted

    def _find_needed(self, wanted: NDArray[np.intp]) -> NDArray[np.bool_]:
        """Finds which packets to decode: from the keyframe before each wanted frame, up to it."""
        needed = np.zeros(len(self._stamps), bool)
        for position in wanted:
            earlier = self._keys[self._stamps[self._keys] <= self._stamps[position]]
            start = min(earlier[-1], position) if len(earlier) else 0
            needed[start : position + 1] = True
        return needed

    def _decode(self, stream: av.VideoStream, needed: NDArray[np.bool_]) -> Iterator[av.VideoFrame]:
        marked = zip(needed, self._read_packets(stream), strict=False)
        decoder: Any = stream.codec_context
        is_transparent = "alpha_mode" in map(str.lower, stream.metadata)
        if is_transparent and decoder.name in ALPHA_DECODERS:
            decoder = av.CodecContext.create(ALPHA_DECODERS[decoder.name], "r")
            self._limit(decoder)
        for is_needed, run in itertools.groupby(marked, key=lambda pair: pair[0]):
            if is_needed:
                for _, packet in run:
                    yield from decoder.decode(packet)
                yield from decoder.decode(None)
                decoder.flush_buffers()

    def _limit(self, decoder: Any) -> None:
        decoder.options = _limit_pixels(self._max_pixels)  # A clip's size may change midway.
        decoder.thread_type, decoder.thread_count = "AUTO", CODEC_THREADS

    def _read_packets(self, stream: av.VideoStream) -> Iterator[Any]:
        container: Any = stream.container
        packets = (packet for packet in container.demux(stream) if packet.size)
        for position, packet in enumerate(packets):
            self._deadline.check()
            if position == MAX_FRAMES:
                raise TooLarge(f"the clip has more than the limit of {MAX_FRAMES:,} frames")
            if packet.is_corrupt:
                raise InvalidRequest(f"the clip is damaged or cut short at frame {position}")
            if packet.pts is None:
                packet.pts = position if packet.dts is None else packet.dts
            yield packet

    @contextmanager
    def _open(self) -> Iterator[av.VideoStream]:
        try:
            with open_container(self._file, self._max_pixels) as container:
                stream = container.streams.best("video")
                if not isinstance(stream, av.VideoStream):
                    raise InvalidRequest("the file holds no video")
                decoder = stream.codec_context
                if decoder is None or decoder.name not in DECODERS.split(","):
                    raise InvalidRequest(f"the clip's codec is not one of {DECODERS}")
                if decoder.width:
                    check_size(Size(decoder.height, decoder.width), self._max_pixels)
                self._limit(decoder)
                yield stream
        except (av.FFmpegError, OSError, ValueError) as error:
            reason = quote(getattr(error, "strerror", None) or str(error))
            raise InvalidRequest(
                "it is not a readable clip (MP4, MOV, WebM, MKV, AVI, MPEG, FLV or an animated "
                f"image, of up to {self._max_pixels:,} pixels a frame): {reason}"
            ) from error
