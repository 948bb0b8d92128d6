"""Counts the values in JSON without parsing it. A parser would hold the GIL while it built them."""

from typing import NamedTuple

from beamsplit.errors import TooLarge
from beamsplit.settings import IngressSettings

# Other threads run between slices.
SLICE_BYTES = 64 * 1024
# A key takes about as long to parse as this many values do.
KEY_VALUES = 3
# The time to parse an integer grows with the square of its length.
LONGEST_NUMBER = 100
DIGITS_AS_ZEROS = bytes.maketrans(b"123456789", b"0" * 9)


class Structure(NamedTuple):
    values: int
    """An object's key counts as `KEY_VALUES` of them."""
    containers: int
    """Objects and arrays."""


def check_structure(body: bytes, limits: IngressSettings) -> Structure:
    """Stops at the first slice that passes a limit."""
    values, containers, start, in_string = 1, 0, 0, False
    while start < len(body):
        end = start + SLICE_BYTES
        if in_string and body.find(b'"', start, end) < 0 and body[end - 1 : end] != b"\\":
            start = end  # Most of a large body is base64.
            continue
        piece = body[start:end]
        if b"\\" in piece:
            piece = piece.replace(b"\\\\", b"").replace(b'\\"', b"")
        # A backslash that is left at the end escapes the first byte of the next slice.
        start = end + piece.endswith(b"\\")
        stretches = piece.split(b'"')
        bare = b"".join(stretches[in_string::2])
        in_string ^= len(stretches) % 2 == 0

        opened = bare.count(b"{") + bare.count(b"[")
        containers += opened
        values += opened + bare.count(b",") + KEY_VALUES * bare.count(b":")
        if b"0" * LONGEST_NUMBER in (digits := bare.translate(DIGITS_AS_ZEROS)):
            values += digits.count(b"0")
        _check(containers, "objects and arrays", limits.max_body_containers, "max_body_containers")
        _check(values, "values", limits.max_body_values, "max_body_values")
    return Structure(values, containers)


def _check(count: int, what: str, limit: int, setting: str) -> None:
    if count > limit:
        raise TooLarge(
            f"The body has more than the limit of {limit:,} JSON {what} (ingress.{setting})."
        )
