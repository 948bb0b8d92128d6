"""Reads a custom tool's grammar, in the part of Lark that OpenAI documents for such tools."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from graphlib import CycleError, TopologicalSorter
from typing import Literal, NamedTuple

from beamsplit.errors import quote
from beamsplit.prompts.grammar.repeats import MAX_SPELT_OUT, TOO_LONG, measure_expansion
from beamsplit.prompts.grammar.schemas import find_grammar_error

MAX_CHARACTERS = 16 * 1024
MAX_DEFINITIONS = 256
MAX_WRITTEN_OUT = 50_000
"""How many tokens a terminal may have, once each name in it is replaced by its definition."""

STRING = r'"(?:\\.|[^"\\\n])*"'
TOKEN = re.compile(
    rf"""(?P<skip> [ \t\r]+ | (?://|\#)[^\n]* )
    | (?P<first>{STRING}) [ ]*\.\.[ ]* (?P<last>{STRING})
    | (?P<string>{STRING}) (?P<any_case>i)?
    | /(?P<regex> (?:\\.|[^/\\])+ )/ (?P<flags>[imslux]*)
    | (?P<name> [_a-zA-Z] (?:\w|-(?!>))* )
    | %import | %ignore | -> | \{{[\d,\ ]+\}} | [\n:|()\[\]?*+&,.!]
    | ~[ ]*(?P<least>\d+) (?:[ ]*\.\.[ ]*(?P<most>\d+))?
    """,
    re.VERBOSE | re.DOTALL,
)
DECIMAL = r"(?:[0-9]+\.[0-9]*|\.[0-9]+)"
FLOAT = rf"(?:[0-9]+[eE][-+]?[0-9]+|{DECIMAL}(?:[eE][-+]?[0-9]+)?)"
COMMON = {
    "DIGIT": "[0-9]",
    "HEXDIGIT": "[0-9a-fA-F]",
    "INT": "[0-9]+",
    "SIGNED_INT": "[-+]?[0-9]+",
    "DECIMAL": DECIMAL,
    "FLOAT": FLOAT,
    "SIGNED_FLOAT": f"[-+]?{FLOAT}",
    "NUMBER": f"{FLOAT}|[0-9]+",
    "SIGNED_NUMBER": f"[-+]?(?:{FLOAT}|[0-9]+)",
    "ESCAPED_STRING": r'"(?:[^"\\]|\\.)*"',
    "LCASE_LETTER": "[a-z]",
    "UCASE_LETTER": "[A-Z]",
    "LETTER": "[a-zA-Z]",
    "WORD": "[a-zA-Z]+",
    "CNAME": "[_a-zA-Z][_a-zA-Z0-9]*",
    "WS_INLINE": r"[ \t]+",
    "WS": r"[ \t\f\r\n]+",
    "CR": r"\r",
    "LF": r"\n",
    "NEWLINE": r"(?:\r?\n)+",
    "SH_COMMENT": r"#[^\n]*",
    "CPP_COMMENT": r"\/\/[^\n]*",
    "C_COMMENT": r"\/\*(?:[^*]|\*+[^*\/])*\*+\/",
    "SQL_COMMENT": r"--[^\n]*",
}
"""What `%import common` offers. Each is spelt out, because it may have to be rewritten for JSON."""


class Token(NamedTuple):
    kind: Literal["name", "string", "regex", "syntax"]
    text: str


@dataclass(frozen=True)
class Definitions:
    bodies: dict[str, list[Token]]
    """Each rule and terminal by its name."""
    ignored: list[str]
    """The terminals that may come between the others."""
    is_regular: bool
    """Whether the whole grammar can be one terminal, as it can if no rule is recursive."""


def is_terminal(name: str) -> bool:
    return name.isupper()


@lru_cache(maxsize=64)
def read_definitions(source: str) -> Definitions:
    """Raises ValueError, with words for the client, if the grammar cannot be enforced."""
    if len(source) > MAX_CHARACTERS:
        raise ValueError(f"it has {len(source):,} characters; the limit is {MAX_CHARACTERS:,}")
    source = TOKEN.sub(_rewrite_repeats, source)
    bodies: dict[str, list[Token]] = {}
    ignored: list[str] = []
    for first, *rest in _split_statements(source):
        if first == ("syntax", "%import"):
            bodies |= _read_import(rest)
        elif first == ("syntax", "%ignore"):
            ignored.append(name := f"%IGNORE{len(ignored)}")
            bodies[name] = rest
        else:
            bodies |= _read_definition([first, *rest])
    if len(bodies) > MAX_DEFINITIONS:
        raise ValueError(f"it has {len(bodies)} definitions; the limit is {MAX_DEFINITIONS}")
    if "start" not in bodies:
        raise ValueError("it has no rule named start")
    if not _fits_a_terminal({name: body for name, body in bodies.items() if is_terminal(name)}):
        raise ValueError(f"a terminal refers to itself, or has over {MAX_WRITTEN_OUT:,} parts")
    if unknown := {name for body in bodies.values() for name in _list_names(body)} - bodies.keys():
        raise ValueError(f"{quote(min(unknown))} is not defined")
    # llguidance checks only the definitions that are used, so only those are kept.
    used = ["start", *ignored]
    for name in used:
        used += [new for new in dict.fromkeys(_list_names(bodies[name])) if new not in used]
    bodies = {name: bodies[name] for name in used}
    definitions = Definitions(bodies, ignored, _fits_a_terminal(bodies))
    if _measure_longest_literal(definitions) > MAX_SPELT_OUT:
        raise ValueError(TOO_LONG)
    if error := find_grammar_error(source):
        raise ValueError(error)
    return definitions


def _rewrite_repeats(token: re.Match[str]) -> str:
    """Rewrites Lark's own way to count, `~1..2`, which llguidance 1.7 cannot read."""
    return f"{{{token['least']},{token['most'] or token['least']}}}" if token["least"] else token[0]


def _split_statements(source: str) -> list[list[Token]]:
    statements: list[list[Token]] = []
    depth, is_new_line = 0, True
    for token in _tokenise(source):
        syntax = token.text if token.kind == "syntax" else ""
        if syntax == "\n":
            is_new_line = True
            continue
        if not statements or (is_new_line and not depth and syntax != "|"):
            statements.append([])
        statements[-1].append(token)
        depth, is_new_line = depth + (syntax in ("(", "[")) - (syntax in (")", "]")), False
    return statements


def _tokenise(source: str) -> Iterator[Token]:
    at = 0
    while at < len(source):
        if not (match := TOKEN.match(source, at)):
            raise ValueError(f"{quote(source[at:], 30)} is not supported")
        at = match.end()
        if match["first"]:
            first, last = (_write_code_points(json.loads(match[end])) for end in ("first", "last"))
            yield Token("regex", f"[{first}-{last}]")
        elif match["any_case"]:
            yield Token("regex", f"(?i:{_write_code_points(json.loads(match['string']))})")
        elif match["string"]:
            yield Token("string", json.loads(match["string"]))
        elif match["regex"]:
            yield Token("regex", (match["flags"] and f"(?{match['flags']})") + match["regex"])
        elif not match["skip"]:
            yield Token("name" if match["name"] else "syntax", match[0])


def _read_import(tokens: list[Token]) -> dict[str, list[Token]]:
    module, *names = [token.text for token in tokens if token.kind == "name"] or [""]
    is_renamed = ("syntax", "->") in tokens and len(names) == 2
    sources = {names[1]: names[0]} if is_renamed else {name: name for name in names}
    if module != "common" or not COMMON.keys() >= set(sources.values()):
        raise ValueError(f"%import takes only these of common: {', '.join(COMMON)}")
    return {name: [Token("regex", COMMON[source])] for name, source in sources.items()}


def _read_definition(tokens: list[Token]) -> dict[str, list[Token]]:
    """Reads one definition.

    `?`, `!` and aliases only shape Lark's parse tree, so they are dropped."""
    while tokens[:1] in ([("syntax", "?")], [("syntax", "!")]):
        tokens = tokens[1:]
    match tokens:
        case [Token("name", name), Token("syntax", ":"), *body]:
            while (arrow := Token("syntax", "->")) in body:
                del body[body.index(arrow) : body.index(arrow) + 2]
            return {name: body}
    line = " ".join(token.text for token in tokens[:8])
    raise ValueError(f"{quote(line)} is not of the form name: expression")


def _fits_a_terminal(bodies: dict[str, list[Token]]) -> bool:
    sizes: dict[str, int] = {}
    try:
        for name in TopologicalSorter(
            {n: _list_names(b) for n, b in bodies.items()}
        ).static_order():
            body = bodies.get(name, [])
            sizes[name] = len(body) + sum(sizes[inner] for inner in _list_names(body))
    except CycleError:
        return False
    return max(sizes.values(), default=0) <= MAX_WRITTEN_OUT


def _measure_longest_literal(definitions: Definitions) -> int:
    """Measures the longest literal text that the definitions spell out.

    Each definition is measured as a pattern, in which a name is a run as long as its text."""
    bodies, lengths = definitions.bodies, dict[str, int]()
    uses = {
        name: [inner for inner in _list_names(body) if definitions.is_regular or is_terminal(inner)]
        for name, body in bodies.items()
    }

    def as_pattern(token: Token) -> str:
        if token.kind == "syntax":
            return {"[": "(", "]": ")"}.get(token.text, token.text.replace(" ", ""))
        if token.kind == "regex":
            return f"({token.text})"
        length = len(token.text) if token.kind == "string" else lengths.get(token.text, 0)
        return f"(a{{{length}}})"

    for name in TopologicalSorter(uses).static_order():
        lengths[name] = measure_expansion("".join(map(as_pattern, bodies[name])))
    return max(lengths.values())


def _list_names(body: list[Token]) -> list[str]:
    return [token.text for token in body if token.kind == "name"]


def _write_code_points(text: str) -> str:
    return "".join(rf"\x{{{ord(character):x}}}" for character in text)
