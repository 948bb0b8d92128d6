"""The two outcomes of preparing a part: a `Media`, or an error that says where the part is."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from blake3 import blake3

from beamsplit.errors import InvalidRequest, TooLarge
from beamsplit.generation import Media, MediaKind
from beamsplit.media.decode.colour import Pixels
from beamsplit.media.plans import Plan


def finish(pixels: Pixels, plan: Plan, fps: float | None = None) -> Media:
    """Wraps pixels as `Media`. Only a clip has an `fps`."""
    if plan.repeats:
        pixels = np.concatenate([pixels, pixels[-1:].repeat(plan.repeats, axis=0)])
    digest = blake3(repr((pixels.shape, plan.tokens, fps)).encode())
    digest.update(pixels.data.cast("B"))
    kind: MediaKind = "image" if fps is None else "video"
    return Media(kind, pixels, digest.hexdigest(), plan.tokens, plan.expansion, fps)


@contextmanager
def name_in_errors(location: str, param: str | None = None) -> Iterator[None]:
    """Prefixes an error's message with the `param` of the part that caused it."""
    try:
        yield
    except InvalidRequest as error:
        kind = TooLarge if isinstance(error, TooLarge) else InvalidRequest
        raise kind(f"{location}: {error.message}", param, error.code) from None
