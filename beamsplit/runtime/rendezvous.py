"""Weighted rendezvous hashing, by which every ingress makes the same choice with no shared state.

A key goes to the nearest candidate. One that comes, goes or changes weight moves only its own keys.
"""

import hashlib
import math


def measure_distance(*names: str, weight: float = 1) -> float:
    """Returns the distance from a key to a candidate. `names` holds the key and the candidate."""
    digest = hashlib.blake2b(repr(names).encode(), digest_size=6).digest()
    uniform = (int.from_bytes(digest) + 0.5) / 2**48
    return -math.log(uniform) / weight
