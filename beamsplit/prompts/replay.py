"""Reasoning in a form that clients send back unread: an `encrypted_content` or a `signature`.

It is encoded and not encrypted, so that any replica can read it back.
"""

import pybase64

PREFIX = "beamsplit.1."


def encode_reasoning(text: str) -> str:
    """Encodes reasoning for a client to send back.

    It is never empty, because some clients do not send back a block without a signature."""
    return PREFIX + pybase64.b64encode_as_string(text.encode())


def decode_reasoning(content: str) -> str:
    """Decodes reasoning that a client sent back.

    The result is empty if it is damaged, or another provider's, which only its own models can
    read."""
    if not content.startswith(PREFIX):
        return ""
    try:
        return pybase64.b64decode(content.removeprefix(PREFIX), validate=True).decode()
    except ValueError:
        return ""
