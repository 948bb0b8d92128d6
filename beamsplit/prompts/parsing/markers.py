"""A dialect's reasoning markers as patterns, for their right places and for wrong ones."""

import re
from dataclasses import dataclass
from functools import cache

import regex

from beamsplit.prompts.grammar.patterns import NOTHING, SPACE, compile_patterns, loosen
from beamsplit.prompts.tools.dialects import Dialect
from beamsplit.prompts.tools.forms import split_pieces

TAG = re.compile(r"<.+>|\[.+\]")
INDENT = r"\s{0,8}"


@dataclass(frozen=True)
class MarkerPatterns:
    start: regex.Pattern[str]
    end: regex.Pattern[str]
    free_end: regex.Pattern[str]
    """`end`, or the group `header`: the start of an answer, before which `end` is missing."""
    lone_end: regex.Pattern[str]
    """`end` at the start of a reply."""
    strays: tuple[regex.Pattern[str], ...]
    """The markers, headers and parts of them that can stray into an answer, the longest first."""
    anywhere: regex.Pattern[str]
    """One of `strays`, or the group `opener`."""
    plain_end: regex.Pattern[str]
    text_end: regex.Pattern[str]
    """These two are the dialect's `answer_end` and `text_end`, or the group `stray`."""
    leads: frozenset[str]
    """The characters that a stray marker can start with."""


@cache
def compile_markers(dialect: Dialect) -> MarkerPatterns:
    thought, header, patterns = dialect.thought, dialect.answer.open, compile_patterns(dialect)
    start, end = loosen(thought.open), loosen(thought.close)
    tags = [tag for text in (thought.open, thought.close, header) for tag in _list_tags(text)]
    # Another header may name another channel, such as gpt-oss's `commentary`.
    headers = [
        [r"\w{1,32}" if p.isalpha() else loosen(p) for p in tail] for tail in _list_tails(header)
    ]
    longer = [*([loosen(p) for p in tail] for tail in _list_tails(thought.close)), *headers]
    strays = [SPACE.join(parts) for parts in sorted(longer, key=len, reverse=True)]
    strays = list(dict.fromkeys([*strays, *map(loosen, tags)]))
    any_tag = f"(?P<stray>{'|'.join(map(loosen, dict.fromkeys(tags)))})"

    def or_stray(pattern: regex.Pattern[str]) -> regex.Pattern[str]:
        return regex.compile(any_tag if pattern is NOTHING else f"{pattern.pattern}|{any_tag}")

    return MarkerPatterns(
        start=regex.compile(INDENT + start),
        end=regex.compile(end),
        free_end=regex.compile(f"{end}|(?P<header>{loosen(header)})" if header else end),
        lone_end=regex.compile(INDENT + end),
        strays=tuple(map(regex.compile, strays)),
        anywhere=regex.compile("|".join([f"(?P<opener>{start})", *strays])),
        plain_end=or_stray(patterns.answer_end),
        text_end=or_stray(patterns.text_end),
        leads=frozenset(tag[0] for tag in tags),
    )


def _list_tags(marker: str) -> list[str]:
    """Lists a marker's tags, or all of it if it has none, as `◁think▷` has not."""
    return list(filter(TAG.fullmatch, split_pieces(marker))) or [marker.strip()] * bool(
        marker.strip()
    )


def _list_tails(marker: str) -> list[list[str]]:
    """Lists the pieces of a marker from each of its tags on."""
    solid = [piece.strip() for piece in split_pieces(marker) if piece.strip()]
    return [solid[at:] for at, piece in enumerate(solid) if TAG.fullmatch(piece)]
