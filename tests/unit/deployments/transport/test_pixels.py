import numpy as np
import pytest

from beamsplit.generation import Generation, Media, Sampling
from deployments.transport.pixels import HeldPixels, PixelsNotHeld, to_reference


def picture(shade):
    return Media("image", np.full((100, 100, 3), shade, np.uint8), f"digest {shade}", 9)


def shades(held, *media):
    generation = held.complete(Generation("id", (1,), Sampling(1), media=media))
    return [int(item.pixels.mean()) for item in generation.media]


def test_a_named_picture_is_filled_in_until_it_is_evicted():
    held = HeldPixels(70_000)
    assert shades(held, picture(1), picture(2)) == [1, 2]
    assert shades(
        held, picture(3), to_reference(picture(1)), picture(4), to_reference(picture(2))
    ) == [
        3,
        1,
        4,
        2,
    ]
    assert shades(held, to_reference(picture(4))) == [4]
    with pytest.raises(PixelsNotHeld):
        shades(held, to_reference(picture(1)))


def test_a_picture_larger_than_the_cache_is_used_but_not_kept():
    held = HeldPixels(100)
    assert shades(held, picture(1)) == [1]
    with pytest.raises(PixelsNotHeld):
        shades(held, to_reference(picture(1)))
