"""The order of a batch's lines that reuses the prefix cache best."""

from array import array
from collections.abc import Mapping
from typing import Any
from zlib import crc32

PROMPT_FIELDS = (
    *("cache_salt", "previous_response_id", "instructions", "system", "tools"),
    *("messages", "input", "prompt"),
)
"""Every endpoint's fields that decide its prompt, in the order in which a model reads them."""
LABELS = frozenset({"type", "role"})
"""Keys that a client may write before or after the content, and that never tell prompts apart."""
SOURCES = frozenset({"url", "image_url", "video_url", "file_url", "file_data", "data"})
# Each is about one block of a KV cache.
BLOCK_CHARACTERS = 256
BLOCK_TOKENS = 64
# Prompts that agree this far, about a million characters, are neighbours in any case.
MOST_BLOCKS = 4096


def make_prefix_key(body: Mapping[str, Any]) -> bytes:
    """Gives a hash of each block of the prompt, end to end.

    Sorting by this puts each line beside those with which it shares its longest prefix, so a
    prefix is computed once, and is not needed again after it leaves the cache."""
    hashes = array("I")
    pending = [(field, body.get(field)) for field in reversed(PROMPT_FIELDS)]
    while pending and len(hashes) < MOST_BLOCKS:
        name, value = pending.pop()
        if isinstance(value, str):
            # No part of an image can be reused without the rest.
            size = len(value) + 1 if name in SOURCES else BLOCK_CHARACTERS
            starts = range(0, len(value), size)[:MOST_BLOCKS]
            hashes.extend(crc32(value[start : start + size].encode()) for start in starts)
        elif isinstance(value, dict):
            pending += [item for item in reversed(value.items()) if item[0] not in LABELS]
        elif isinstance(value, list) and value and type(value[0]) is int:
            starts = range(0, len(value), BLOCK_TOKENS)[:MOST_BLOCKS]
            hashes.extend(crc32(b"%a" % value[start : start + BLOCK_TOKENS]) for start in starts)
        elif isinstance(value, list):
            pending += [(name, item) for item in reversed(value)]
    return hashes.tobytes()
