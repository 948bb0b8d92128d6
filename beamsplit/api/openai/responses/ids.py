"""An item's id holds its response's, so that the store needs no index of items."""

import re
from typing import Literal

Side = Literal["input", "output"]
RESPONSE_PREFIX = "resp_"
ITEM_ID = re.compile(r"[a-z]+_(?P<response>[0-9a-f]{24})(?P<side>[io])\d+")


def make_item_id(prefix: str, response_id: str, side: Side, index: int) -> str:
    return f"{prefix}{response_id.removeprefix(RESPONSE_PREFIX)}{side[0]}{index}"


def home_of(item_id: str) -> tuple[str, Side] | None:
    """Returns the response that would hold the item, and in which of its lists."""
    if not (match := ITEM_ID.fullmatch(item_id)):
        return None
    return RESPONSE_PREFIX + match["response"], "input" if match["side"] == "i" else "output"
