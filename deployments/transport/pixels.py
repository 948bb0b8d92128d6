"""Sends a picture's pixels to a model replica once. Later turns name it by its digest."""

from dataclasses import replace

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from beamsplit.errors import Unavailable
from beamsplit.generation import Generation, Media

NO_PIXELS: NDArray[np.uint8] = np.empty(0, np.uint8)
ENTRY_BYTES = 1024


class PixelsNotHeld(Unavailable):
    """The replica lacks a picture that came as a reference. The ingress asks again, with pixels."""


def to_reference(media: Media) -> Media:
    return replace(media, pixels=NO_PIXELS)


def is_reference(media: Media) -> bool:
    return not media.pixels.size


class HeldPixels:
    """The pictures that a model replica was sent most recently."""

    def __init__(self, max_bytes: int) -> None:
        self._held: LRUCache[str, NDArray[np.uint8]] = LRUCache(max_bytes, _size)

    def complete(self, generation: Generation) -> Generation:
        """Fills in the pixels of the references, and keeps the others for later turns."""
        if not generation.media:
            return generation
        try:
            media = [
                replace(item, pixels=self._held[item.digest]) if is_reference(item) else item
                for item in generation.media
            ]
        except KeyError:
            raise PixelsNotHeld("The model's replica no longer holds a picture.") from None
        for item in generation.media:
            if not is_reference(item) and _size(item.pixels) <= self._held.maxsize:
                # A copy, because a view would keep the whole call pinned in Ray's object store.
                self._held[item.digest] = item.pixels.copy()
        return replace(generation, media=tuple(media))


def _size(pixels: NDArray[np.uint8]) -> int:
    return ENTRY_BYTES + pixels.nbytes
