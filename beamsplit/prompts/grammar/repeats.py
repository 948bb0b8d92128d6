"""Finds patterns that spell out a huge text, such as `(a{1000}){1000}`, without compiling them.

llguidance works through such a text byte by byte when a reply reaches it. That may be midway, where
no trial finds it, and where it would hold up the engine's whole batch.
"""

import re
from dataclasses import dataclass
from functools import lru_cache

MAX_SPELT_OUT = 20_000
TOO_LONG = f"it spells out a text of over the limit of {MAX_SPELT_OUT} characters"
PIECE = re.compile(
    r"""
    (?P<open>\((?:\?(?:P?<\w+>|[a-zA-Z-]*:))?)
    | \{(?P<count>\d{1,12})(?:,\d*)?\}
    | \[\\?[^dDsSwW\\]\]
    | (?P<free>\.|\\[dDsSwWbB]|\\[pP](?:\{[^}]*\}?|.)|\[\^?\]?(?:\\.|[^\]\\])*\]?)
    | (?P<mark>[*+?^$])
    | \\[xuU]\{[^}]*\}? | \\x.. | \\u.... | \\. | .
    """,
    re.VERBOSE | re.DOTALL,
)


@dataclass
class _Group:
    earlier: int = 0
    """The longest of the alternatives that have ended."""
    length: int = 0
    last: int = 0
    """The length of the item that a count would repeat."""

    def add(self, length: int) -> None:
        self.length, self.last = self.length + length, length

    @property
    def longest(self) -> int:
        return max(self.earlier, self.length)


def find_repeat_error(pattern: str) -> str | None:
    return TOO_LONG if "{" in pattern and measure_expansion(pattern) > MAX_SPELT_OUT else None


@lru_cache(maxsize=256)
def measure_expansion(pattern: str) -> int:
    """Counts the pattern's literal characters, with each lowest count written out."""
    groups = [_Group()]
    for piece in PIECE.finditer(pattern):
        group = groups[-1]
        if piece["open"]:
            groups.append(_Group())
        elif piece[0] == ")" and len(groups) > 1:
            inner = groups.pop()
            groups[-1].add(inner.longest)
        elif piece[0] == "|":
            groups[-1] = _Group(group.longest)
        elif piece["count"]:
            group.length -= group.last
            group.add(min(group.last * max(int(piece["count"]), 1), MAX_SPELT_OUT + 1))
        elif not piece["mark"]:
            group.add(0 if piece["free"] else 1)
    return groups[0].longest
