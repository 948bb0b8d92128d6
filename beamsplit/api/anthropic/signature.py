"""A thinking block's signature, which carries the reasoning when the block does not show it."""

import base64

from beamsplit.errors import InvalidRequest

PREFIX = "beamsplit.1."


def signed(hidden_reasoning: str = "") -> str:
    """It is never empty, because some clients do not send back a block without a signature."""
    return PREFIX + base64.b64encode(hidden_reasoning.encode()).decode()


def reasoning_in(signature: str, param: str) -> str:
    """Another server's signature holds nothing that a model here can read."""
    if not signature.startswith(PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(PREFIX), validate=True).decode()
    except ValueError:
        raise InvalidRequest(f"{param} is damaged; send it back as it came.", param) from None
