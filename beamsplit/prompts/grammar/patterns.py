"""A dialect's markers as patterns, as loose as an unconstrained model needs.

Every repetition is bounded, so the parser never holds back or reads again more than a header.
"""

import re
from dataclasses import dataclass
from functools import cache

import regex

from beamsplit.prompts.tools.dialects import CALL_ID, Dialect
from beamsplit.prompts.tools.forms import ID_PLACEHOLDER, NAME_PLACEHOLDER, Form, split_pieces

SPACE = r"\s{0,64}"
NAME = r"(?P<name>[\w.-]{1,256}+)"
ARGUMENTS_KEY = '"(?:arguments|parameters)"'
VARIANTS = {
    NAME_PLACEHOLDER: r"[\w.-]{1,256}",
    ID_PLACEHOLDER: r"[\w-]{1,64}",
    '"arguments"': ARGUMENTS_KEY,
    '"parameters"': ARGUMENTS_KEY,
    "[ARGS]": rf"(?:{re.escape(CALL_ID)}\w{{1,64}})?\[ARGS\]",
    "}": rf'(?:,{SPACE}"id"{SPACE}:{SPACE}"[^"]{{0,64}}"{SPACE})?\}}',
}
NOTHING = regex.compile("(?!)")


@dataclass(frozen=True)
class LoosePatterns:
    opening: regex.Pattern[str]
    """Up to a first call's arguments. The group `formN` tells which form matched."""
    joins: tuple[regex.Pattern[str], ...]
    """For each form, from one call's arguments to the next call's."""
    closes: tuple[regex.Pattern[str], ...]
    answer_start: regex.Pattern[str] = NOTHING
    answer_end: regex.Pattern[str] = NOTHING
    answer_endings: tuple[regex.Pattern[str], ...] = ()
    """Each alternative of `answer_end`, the longest first."""
    text_end: regex.Pattern[str] = NOTHING
    """Whatever can interrupt text: the `opening` of a call, or the group `answer_end`."""


@cache
def compile_patterns(dialect: Dialect) -> LoosePatterns:
    gap = "" if dialect.ordinary_marker else SPACE
    forms = dialect.forms
    openings = [
        f"(?P<form{i}>{loosen(form.open + form.before)}{gap}{_write_header(form)})"
        for i, form in enumerate(forms)
    ]
    if dialect.code_marker:
        openings.append(f"(?P<code>{re.escape(dialect.code_marker)})")
    if dialect.no_calls:
        openings.append(f"(?P<nothing>{loosen(dialect.no_calls)})")
    joins = [SPACE + loosen(f.join) + gap + _write_header(f) if f.join else "(?!)" for f in forms]
    interruptions = [] if dialect.calls_apart else list(openings)
    endings = sorted({dialect.answer_to_calls, dialect.answer.close} - {""}, key=len, reverse=True)
    answer_end = f"(?P<answer_end>{'|'.join(map(loosen, endings))})" if endings else ""
    if answer_end:
        interruptions.append(answer_end)
    return LoosePatterns(
        opening=regex.compile("|".join(openings)),
        joins=tuple(map(regex.compile, joins)),
        closes=tuple(
            regex.compile(SPACE + loosen(f.close) if f.close.strip() else "") for f in forms
        ),
        answer_start=regex.compile(SPACE + loosen(dialect.answer.open)),
        answer_end=regex.compile(answer_end) if answer_end else NOTHING,
        answer_endings=tuple(regex.compile(loosen(ending)) for ending in endings),
        text_end=regex.compile("|".join(interruptions)) if interruptions else NOTHING,
    )


def loosen(literal: str) -> str:
    """Makes a pattern for `literal` with any spacing between its pieces."""
    solid = [piece.strip() for piece in split_pieces(literal) if not piece.isspace()]
    return SPACE.join(VARIANTS.get(piece) or re.escape(piece) for piece in solid)


def _write_header(form: Form) -> str:
    if form.is_json:
        return rf'"{NAME}"{SPACE}(?:{loosen(form.middle)}|(?P<bare>(?=\}})))'
    if form.middle.isspace() and not form.pairs:
        return NAME + r" ?\n"
    # A name or an id is only complete once some other character follows it.
    is_open_ended = form.middle.strip()[-1:] in ("", ID_PLACEHOLDER)
    return NAME + SPACE + loosen(form.middle) + (r"(?=[^\w.-])" if is_open_ended else "")
