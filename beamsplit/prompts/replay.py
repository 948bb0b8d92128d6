"""Reasoning in a form that clients send back unread: an `encrypted_content` or a `signature`.

It is encoded and not encrypted, so that any replica can read it back.
"""

import pybase64

from beamsplit.errors import InvalidRequest

PREFIX = "beamsplit.1."


def encoded_reasoning(text: str) -> str:
    """It is never empty, because some clients do not send back a block without a signature."""
    return PREFIX + pybase64.b64encode_as_string(text.encode())


def decoded_reasoning(content: str, param: str) -> str:
    """Empty for another provider's, which only its own models can read."""
    if not content.startswith(PREFIX):
        return ""
    try:
        return pybase64.b64decode(content.removeprefix(PREFIX), validate=True).decode()
    except ValueError:
        raise InvalidRequest(
            f"{param} is damaged; send it exactly as the response gave it.", param
        ) from None
