"""Derives `Pairs` from the text that is written for arguments of each type."""

import re
from collections.abc import Callable, Mapping
from typing import Any

from beamsplit.prompts.learning.probe import (
    FIRST_KEY,
    FIRST_TOOL,
    NUMBER,
    SECOND_KEY,
    Probe,
    UnreadableTemplate,
    find_between,
)
from beamsplit.prompts.tools.pairs import Notation, Pairs

Writer = Callable[[Mapping[str, Any]], str]
"""Writes a call with the given arguments."""

TEXT, OTHER_NUMBER = "Ztext", 8462
SAMPLES: dict[str, tuple[Any, str]] = {
    "number": (73.5, r"73\.5"),
    "boolean": (True, "[Tt]rue"),
    "null": (None, "null|None"),
    "array": ([TEXT], r"\["),
    "object": ({SECOND_KEY: NUMBER}, r"\{"),
}
"""A value of each other type, and a pattern for how its text starts."""


def learn_pairs(write: Writer, probe: Probe) -> tuple[str, Pairs, str]:
    """Returns the text between a call's name and its arguments, the record, and the text after."""
    lead, middle, gap, tail = _split_around(write, NUMBER)
    after = probe.shared_start(gap, tail)
    before = probe.shared_end(lead, gap.removeprefix(after))
    separator = gap.removeprefix(after).removesuffix(before)

    _, string_middle, string_gap, _ = _split_around(write, TEXT)
    quote = string_gap.removesuffix(gap)
    if not string_gap.endswith(gap) or (quote and string_middle != middle + quote):
        raise UnreadableTemplate("a string argument is closed differently from how it is opened")
    if not (quote or after.strip()) or not middle:
        raise UnreadableTemplate("nothing marks the end of a key, or of a string argument")

    samples = {n: write({FIRST_KEY: v}).partition(FIRST_KEY)[2] for n, (v, _) in SAMPLES.items()}
    middles = dict.fromkeys(["string", "integer", *SAMPLES], middle)
    if not quote and string_middle != middle:
        middles["string"] = string_middle
        for name, text in samples.items():
            middles[name] = _find_before_value(text, SAMPLES[name][1], middle[-1]) or middle
    notation = _learn_notation(quote, "".join(text.removesuffix(tail) for text in samples.values()))
    pairs = Pairs(before, tuple(middles.items()), after, separator, not quote, notation)
    return lead.removesuffix(before), pairs, tail.removeprefix(after)


def _split_around(write: Writer, value: Any) -> tuple[str, str, str, str]:
    """Splits a call that has two arguments.

    Returns the text before the first key, before its value, after that value, and at the end."""
    text = write({FIRST_KEY: value, SECOND_KEY: OTHER_NUMBER})
    lead = find_between(text, FIRST_TOOL, FIRST_KEY)
    middle = find_between(text, FIRST_KEY, str(value))
    gap = find_between(text, str(value), SECOND_KEY)
    if lead is None or middle is None or gap is None or str(OTHER_NUMBER) not in text:
        raise UnreadableTemplate("a call's arguments are not written as keys with their values")
    if text.count(FIRST_KEY) > 1:
        raise UnreadableTemplate("an argument's key is written twice")
    return lead, middle, gap, text.partition(str(OTHER_NUMBER))[2]


def _find_before_value(text: str, value_start: str, last_character: str) -> str | None:
    """Finds the text that states a value's type, as in `type="null">null`."""
    match = re.search(f"(?<={re.escape(last_character)})(?:{value_start})", text)
    return match and text[: match.start()]


def _learn_notation(quote: str, samples: str) -> Notation:
    if quote in ("", '"') and f"'{TEXT}'" in samples:
        quote = "'"
    return Notation(
        quote or '"',
        bare_keys=bool(re.search(rf"\{{\s*{SECOND_KEY}", samples)),
        python_words="True" in samples or "None" in samples,
    )
