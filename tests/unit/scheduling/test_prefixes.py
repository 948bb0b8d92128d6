import os
import subprocess
import sys

import numpy as np

from beamsplit.generation import Generation, Media, Sampling
from beamsplit.scheduling.prefixes import (
    BLOCK_TOKENS,
    INDEXED_BLOCKS,
    PrefixIndex,
    split_into_blocks,
)
from tests.servers import ROOT

IMAGE = 7
TEXT = tuple(range(100, 100 + 4 * BLOCK_TOKENS))


def blocks(ids, *digests, placeholder=IMAGE):
    media = tuple(Media("image", np.zeros(0, np.uint8), digest, 1000) for digest in digests)
    return split_into_blocks(
        Generation("", tuple(ids), Sampling(1), media=media, placeholder_ids={"image": placeholder})
    )


def cached(held, asked):
    index = PrefixIndex()
    index.add(held)
    return index.count_cached_tokens(asked)


def test_a_prompt_matches_in_whole_blocks_up_to_its_first_difference():
    for place in range(0, len(TEXT), 37):
        changed = (*TEXT[:place], 1, *TEXT[place + 1 :])
        assert cached(blocks(TEXT), blocks(changed)) == place - place % BLOCK_TOKENS
    assert cached(blocks(TEXT), blocks(TEXT * 2)) == len(TEXT)
    assert blocks(()) == {}


def test_an_image_counts_by_its_content_and_its_tokens():
    ids = (*TEXT[:300], IMAGE, 1, 2)
    assert cached(blocks(ids, "cat"), blocks((*ids, 3), "cat")) == 1300
    assert cached(blocks(ids + TEXT, "cat"), blocks(ids + TEXT, "dog")) == BLOCK_TOKENS


def test_a_later_image_leaves_the_earlier_turns_matching():
    first = (IMAGE, *TEXT)
    later = blocks((*first, IMAGE, 1), "cat", "dog")
    assert cached(blocks(first, "cat"), later) == 1000 + len(TEXT)


def test_images_with_no_placeholder_still_tell_prompts_apart():
    cat, dog = (blocks(TEXT, digest, placeholder=None) for digest in ("cat", "dog"))
    assert cached(cat, cat) > 1000
    assert cached(cat, dog) == 0


def test_another_process_finds_the_same_keys():
    code = f"from {__name__} import *; print(blocks((IMAGE, *TEXT), 'cat'))"
    environment = os.environ | {"PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, cwd=ROOT)
    assert printed.decode().strip() == str(blocks((IMAGE, *TEXT), "cat"))


def test_the_index_keeps_what_is_in_use_and_drops_the_rest():
    index, used, unused = PrefixIndex(), blocks(TEXT), blocks(TEXT[1:])
    index.add(unused)
    for start in range(0, 3 * INDEXED_BLOCKS, 100):
        index.add(used)
        index.add(range(start, start + 100))
        assert index.count_cached_tokens(used) == len(TEXT)
    assert index.count_cached_tokens(unused) == 0
