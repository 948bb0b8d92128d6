"""A string's schema as a terminal, for formats that write strings without JSON's quotes."""

import re

from beamsplit.prompts.grammar.rewriting.branches import Branch, Branches
from beamsplit.prompts.grammar.rules import ANYTHING, either, head, pattern, string
from beamsplit.prompts.grammar.schemas import find_grammar_error

DAY = r"(?:0[1-9]|1\d|2[0-8])"
LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[2468][048]|0[48]|[13579][26])00)"
DATE = (
    rf"(?:\d{{4}}-(?:(?:0[1-9]|1[0-2])-{DAY}|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31)"
    rf"|{LEAP_YEAR}-02-29)"
)
HOUR_AND_MINUTE = r"(?:[01]\d|2[0-3]):[0-5]\d"
TIME = rf"{HOUR_AND_MINUTE}:[0-5]\d(?:\.\d{{1,9}})?(?:Z|[+-]{HOUR_AND_MINUTE})"
LABEL = r"[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
OCTET = r"(?:25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
HEX = "[0-9a-fA-F]"
HEX_GROUPS = rf"(?:{HEX}{{1,4}}(?::{HEX}{{1,4}}){{0,3}})?"
CLOCK = r"T(?:\d+H(?:\d+M(?:\d+S)?)?|\d+M(?:\d+S)?|\d+S)"
FORMATS = {
    "date": DATE,
    "time": TIME,
    "date-time": f"{DATE}T{TIME}",
    "duration": rf"P(?:\d+W|{CLOCK}|(?:\d+Y(?:\d+M(?:\d+D)?)?|\d+M(?:\d+D)?|\d+D)(?:{CLOCK})?)",
    "email": rf"[\w+%'-]+(?:\.[\w+%'-]+)*@{LABEL}(?:\.{LABEL})+",
    "hostname": rf"{LABEL}(?:\.{LABEL})*",
    "ipv4": rf"{OCTET}(?:\.{OCTET}){{3}}",
    "ipv6": rf"{HEX}{{1,4}}(?::{HEX}{{1,4}}){{7}}"
    rf"|{HEX_GROUPS}::(?:{HEX}{{1,4}}(?::{HEX}{{1,4}}){{0,2}})?",
    "uri": rf"[A-Za-z][A-Za-z0-9+.-]*:(?:[\w.~:/?#@!$&'()*+,;=-]|%{HEX}{{2}})+",
    "uuid": rf"{HEX}{{8}}(?:-{HEX}{{4}}){{3}}-{HEX}{{12}}",
}


def write_string_terminal(branch: Branch, branches: Branches, closer: str | None = None) -> str:
    """Writes a Lark expression for the text of every string that fits `branch`. `closer` ends a
    string."""
    listed = branch.get("enum", [])
    writable = [text for text in listed if closer is None or head(closer) not in text]
    if writable != listed:
        branches.give_up(f"a value that holds {head(closer or '')!r}")
    parts = [either(string(text) if text else "/(?:)/" for text in writable) or pattern(ANYTHING)]
    if branch.keys() & {"minLength", "maxLength"}:
        least, most = branch.get("minLength", 0), branch.get("maxLength")
        parts.append(f"/(?s:.{{{int(least)},{'' if most is None else int(most)}}})/")
    if (name := branch.get("format")) in FORMATS:
        parts.append(pattern(FORMATS[name]))
    elif name:
        branches.give_up(f"the format {name!r}")
    if "pattern" in branch:
        searched = pattern(_match_anywhere(branch["pattern"]))
        if find_grammar_error(f"start: {searched}"):
            branches.give_up(f"the pattern {branch['pattern']!r}")
        else:
            parts.append(searched)
    return f"({' & '.join(parts)})"


def _match_anywhere(source: str) -> str:
    """Lets a pattern match anywhere in a string, as in a schema. A terminal matches the whole."""
    choices: list[list[str]] = [[]]
    depth = 0
    for atom in re.findall(r"(?s)\\.|\[(?:\\.|[^\]\\])*\]|.", source):
        depth += (atom == "(") - (atom == ")")
        if atom == "|" and depth == 0:
            choices.append([])
        else:
            choices[-1].append(atom)
    for atoms in choices:
        atoms[:1] = [] if atoms[:1] == ["^"] else [ANYTHING, *atoms[:1]]
        atoms[-1:] = [] if atoms[-1:] == ["$"] else [*atoms[-1:], ANYTHING]
    return f"(?:{'|'.join(map(''.join, choices))})"
