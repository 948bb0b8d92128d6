"""Rewrites a regular expression to match the same texts as they are spelt inside a JSON string."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

import regex
from llguidance import LLMatcher

from beamsplit.prompts.grammar.schemas import BYTES

NEEDS_ESCAPE = '"\\' + "".join(map(chr, range(0x20)))
NEEDS_NONE = r'[^"\\\x00-\x1f]'
PIECE = regex.compile(
    r"""(?P<anchor> [$^] | \\[Az] )
    | (?P<syntax> \(\? (?P<flags>[a-zA-Z-]*) [:)] | \(\?P?<\w+> | [()|*+?] | \{[\d,\ ]+\} )
    | (?P<set> \[ \^? \]? (?: \\. | (?&set) | [^\]\\] )*+ \] )
    | \\[pPxuU]\{[^}]*\} | \\[pP]. | \\x.. | \\u.{4} | \\U.{8} | \\. | .""",
    regex.VERBOSE | regex.DOTALL,
)


class Piece(NamedTuple):
    """Syntax, or a pattern for one character. Either pattern may be empty."""

    plain: str
    escapes: str = ""

    def __str__(self) -> str:
        return f"(?:{'|'.join(filter(None, self))})" if self.escapes else self.plain


def escape_for_json(source: str) -> str:
    return "".join(map(str, _split_pieces(source))) or "()"


def escape_as_lexemes(source: str) -> str:
    """A Lark expression for the same, in which the escapes of a final run are lexemes of their own.

    llguidance's lexer never backtracks. In one lexeme, `.+` would take the backslash of a `\\n`
    that follows it for the start of a `\\"`, and the line could never end.
    """
    pieces = list(_split_pieces(source))
    syntax = [piece.plain for piece in pieces if piece.plain.startswith(("(", ")", "|"))]
    if syntax == ["(", ")"] and (pieces[0].plain, pieces[-1].plain) == ("(", ")"):
        pieces, syntax = pieces[1:-1], []
    match pieces:
        case [*start, run, Piece("*" | "+" as times, "")] if run.escapes and not syntax:
            choices = [f"/{run.escapes}/", *([f"/{run.plain}+/"] if run.plain else [])]
            opening = f"/{''.join(map(str, start))}/ " if start else ""
            return f"({opening}({' | '.join(choices)}){times})"
    return f"/{escape_for_json(source)}/"


def _split_pieces(source: str) -> Iterator[Piece]:
    """Splits a pattern into pieces.

    `source` must be known to compile. Raises ValueError for a flag that changes its syntax."""
    dot_takes_newline = [False]
    for match in PIECE.finditer(source):
        text = match[0]
        if match["anchor"]:
            continue  # llguidance allows them only at the ends, where they mean nothing.
        if not match["syntax"]:
            is_any = text == "." and dot_takes_newline[-1]
            yield _escape_character(r"[\s\S]" if is_any else r"[^\n]" if text == "." else text)
            continue
        if text == ")":
            dot_takes_newline.pop()
        elif text.startswith("(") and not text.endswith(")"):
            dot_takes_newline.append(dot_takes_newline[-1])
        on, _, off = (match["flags"] or "").partition("-")
        if unknown := set(on + off) - set("imsu"):
            raise ValueError(f"the flag {min(unknown)!r} of regular expressions is not supported")
        if "s" in on + off:
            dot_takes_newline[-1] = "s" in on
        yield Piece(text)


@lru_cache(maxsize=1024)
def _escape_character(source: str) -> Piece:
    if len(source) == 1 and source not in NEEDS_ESCAPE:
        return Piece(source)
    allowed = LLMatcher(BYTES, f"start: /{source}/", log_level=0).compute_logit_bias()
    special = [character for character in NEEDS_ESCAPE if allowed[ord(character)]]
    if not special:
        return Piece(source)
    spellings = "|".join(json.dumps(c)[1:-1].replace("\\", "\\\\") for c in special)
    has_others = sum(map(bool, allowed[:256])) > len(special)
    return Piece(f"[{source}&&{NEEDS_NONE}]" if has_others else "", f"(?-i:{spellings})")
