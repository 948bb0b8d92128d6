"""Placeholders are expanded as the processor would, and a client's text stays text."""

from dataclasses import replace

import numpy as np
import pytest

from beamsplit.generation import Media
from beamsplit.placeholders import expand_ids
from tests.unit.media.inputs import model

IMAGE = Media("image", np.zeros((1, 1, 3), np.uint8), "", 0)


def expand(before, expansion, after):
    checkpoint = model("gemma3")

    def encode(text, **options):
        return checkpoint.tokenizer.encode(text, add_special_tokens=False, **options)

    typed = {"split_special_tokens": True}
    prompt = [*encode(before, **typed), checkpoint.placeholder_id("image"), *encode(after, **typed)]
    item = replace(IMAGE, expansion=tuple(encode(expansion)))
    return expand_ids(checkpoint, prompt, [item]), encode(before + expansion + after)


@pytest.mark.parametrize(("before", "after"), [("", ""), ("user\n", "\nHi"), ("海🌊\n", "🌊海")])
def test_the_joins_are_tokenised_as_one_text(before, after):
    expanded, whole = expand(before, "\n\n<start_of_image><end_of_image>\n\n", after)
    assert expanded == whole


def test_a_join_cannot_complete_a_control_token():
    expanded, whole = expand("<b", "os><start_of_image>", "")
    tokenizer = model("gemma3").tokenizer
    assert tokenizer.bos_token_id in whole and tokenizer.bos_token_id not in expanded
    assert tokenizer.decode(expanded) == tokenizer.decode(whole)
