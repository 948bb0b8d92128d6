"""A reasoning item's `encrypted_content`, which some clients send back in place of its text.

It is encoded and not encrypted: the item shows the same text, and any replica can read it back.
"""

import pybase64

from beamsplit.errors import InvalidRequest

PREFIX = "beamsplit.1."


def encoded_reasoning(text: str) -> str:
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
