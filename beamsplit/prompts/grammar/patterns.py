"""A dialect's markers as patterns, as loose as an unconstrained model needs.

Every repetition is bounded, so the parser never holds back or reads again more than a header.
"""

import re
from dataclasses import dataclass
from functools import cache

import regex

from beamsplit.prompts.tools.dialects import CALL_ID, END_THINK, THINK, Dialect
from beamsplit.prompts.tools.forms import ID_SLOT, NAME_SLOT, Form, pieces

SPACE = r"\s{0,64}"
NAME = r"(?P<name>[\w.-]{1,256}+)"
ARGUMENTS_KEY = '"(?:arguments|parameters)"'
VARIANTS = {
    NAME_SLOT: r"[\w.-]{1,256}",
    ID_SLOT: r"[\w-]{1,64}",
    '"arguments"': ARGUMENTS_KEY,
    '"parameters"': ARGUMENTS_KEY,
    "[ARGS]": rf"(?:{re.escape(CALL_ID)}\w{{1,64}})?\[ARGS\]",
    "}": rf'(?:,{SPACE}"id"{SPACE}:{SPACE}"[^"]{{0,64}}"{SPACE})?\}}',
}
THINK_START = regex.compile(rf"\s{{0,8}}{THINK}")
THINK_END = regex.compile(END_THINK)
NOTHING = regex.compile("(?!)")


@dataclass(frozen=True)
class Patterns:
    opening: regex.Pattern[str]
    """Up to a first call's arguments. The group `formN` tells which form matched."""
    joins: tuple[regex.Pattern[str], ...]
    """For each form, from one call's arguments to the next call's."""
    closes: tuple[regex.Pattern[str], ...]
    reasoning_start: regex.Pattern[str] = THINK_START
    reasoning_end: regex.Pattern[str] = THINK_END
    answer_start: regex.Pattern[str] = NOTHING
    answer_end: regex.Pattern[str] = NOTHING
    answer_endings: tuple[regex.Pattern[str], ...] = ()
    """Each alternative of `answer_end`, the longest first."""
    text_end: regex.Pattern[str] = NOTHING
    """Whatever can interrupt text: the `opening` of a call, or the group `answer_end`."""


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
    joins = [SPACE + loose(f.join) + gap + _header(f) if f.join else "(?!)" for f in forms]
    interruptions = [] if dialect.calls_apart else list(openings)
    endings = sorted({dialect.answer_to_calls, dialect.answer.close} - {""}, key=len, reverse=True)
    answer_end = f"(?P<answer_end>{'|'.join(map(loose, endings))})" if endings else ""
    if answer_end:
        interruptions.append(answer_end)
    return Patterns(
        opening=regex.compile("|".join(openings)),
        joins=tuple(map(regex.compile, joins)),
        closes=tuple(
            regex.compile(SPACE + loose(f.close) if f.close.strip() else "") for f in forms
        ),
        reasoning_start=regex.compile(r"\s{0,8}" + loose(dialect.thought.open)),
        reasoning_end=regex.compile(loose(dialect.thought.close)),
        answer_start=regex.compile(SPACE + loose(dialect.answer.open)),
        answer_end=regex.compile(answer_end) if answer_end else NOTHING,
        answer_endings=tuple(regex.compile(loose(ending)) for ending in endings),
        text_end=regex.compile("|".join(interruptions)) if interruptions else NOTHING,
    )


def loose(literal: str) -> str:
    """`literal` with any spacing between its pieces."""
    solid = [piece.strip() for piece in pieces(literal) if not piece.isspace()]
    return SPACE.join(VARIANTS.get(piece) or re.escape(piece) for piece in solid)


def _header(form: Form) -> str:
    if form.is_json:
        return rf'"{NAME}"{SPACE}(?:{loose(form.middle)}|(?P<bare>(?=\}})))'
    if form.middle.isspace() and not form.pairs:
        return NAME + r" ?\n"
    # A name or an id is only complete once some other character follows it.
    is_open_ended = form.middle.strip()[-1:] in ("", ID_SLOT)
    return NAME + SPACE + loose(form.middle) + (r"(?=[^\w.-])" if is_open_ended else "")
