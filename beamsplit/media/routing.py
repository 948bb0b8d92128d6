"""The hint that sends a repeated source to the media replica that has it cached."""

import hashlib

from beamsplit.generation import MediaPart

SAMPLE = 2048


def make_source_key(part: MediaPart) -> str:
    """Hashes only a sample of the source. Two sources may collide, so never cache by it."""
    source = part.source if isinstance(part.source, str) else "".join(part.source[:1])
    middle = len(source) // 2
    sample = f"{len(source)}{source[:SAMPLE]}{source[middle : middle + SAMPLE]}{source[-SAMPLE:]}"
    return hashlib.sha256(sample.encode(errors="replace")).hexdigest()[:16]
