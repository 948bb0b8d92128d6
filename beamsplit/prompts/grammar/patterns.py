"""A dialect's markers as patterns, as loose as an unconstrained model needs.

Every repetition is bounded, so the parser never holds back or reads again more than a header.
"""

import re
from dataclasses import dataclass
from functools import cache

import regex

from beamsplit.prompts.tools.dialects import CALL_ID, Dialect, Form, pieces

SPACE = r"\s{0,64}"
NAME = r'(?P<name>[^\s"<>\[\]{}]{1,256})'
ARGUMENTS_KEY = '"(?:arguments|parameters)"'
VARIANTS = {
    '"arguments"': ARGUMENTS_KEY,
    '"parameters"': ARGUMENTS_KEY,
    "[ARGS]": rf"(?:{re.escape(CALL_ID)}\w{{1,64}})?\[ARGS\]",
    "}": rf'(?:,{SPACE}"id"{SPACE}:{SPACE}"[^"]{{0,64}}"{SPACE})?\}}',
}


@dataclass(frozen=True)
class Patterns:
    opening: regex.Pattern[str]
    """Up to a first call's arguments. The group `formN` tells which form matched."""
    joins: tuple[regex.Pattern[str], ...]
    """For each form, from one call's arguments to the next call's."""
    closes: tuple[regex.Pattern[str], ...]


@cache
def patterns_of(dialect: Dialect) -> Patterns:
    gap = "" if dialect.ordinary_marker else SPACE
    forms = dialect.forms
    openings = [
        f"(?P<form{i}>{loose(form.open + form.before)}{gap}{_header(form)})"
        for i, form in enumerate(forms)
    ]
    if dialect.code_marker:
        openings.append(f"(?P<code>{re.escape(dialect.code_marker)})")
    if dialect.no_calls:
        openings.append(f"(?P<nothing>{loose(dialect.no_calls)})")
    return Patterns(
        regex.compile("|".join(openings)),
        tuple(regex.compile(SPACE + loose(form.join) + gap + _header(form)) for form in forms),
        tuple(regex.compile(SPACE + loose(form.close) if form.close else "") for form in forms),
    )


def loose(literal: str) -> str:
    """`literal` with any spacing between its pieces."""
    solid = [piece.strip() for piece in pieces(literal) if not piece.isspace()]
    return SPACE.join(VARIANTS.get(piece) or re.escape(piece) for piece in solid)


def _header(form: Form) -> str:
    if form.is_json:
        return rf'"{NAME}"{SPACE}(?:{loose(form.middle)}|(?P<bare>(?=\}})))'
    return NAME + (r" ?\n" if form.middle.isspace() else SPACE + loose(form.middle))
