"""Reads a checkpoint's `response_template`, which tells transformers how to parse its replies.

A grammar needs the text itself and not a pattern for it, so each pattern is reduced to the
shortest text that it matches.
"""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from beamsplit.prompts.learning.calls import CallWriter
from beamsplit.prompts.learning.probe import FIRST_TOOL, SECOND_TOOL, Arguments, UnreadableTemplate
from beamsplit.prompts.tools.dialects import Markers

Field = Mapping[str, Any]
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
ATOM = r"\\.|\[(?:\\.|[^\]\\])*\]|[^\\()]"
GROUP = re.compile(rf"(?<!\\)\((\?P<\w+>|\?[:=!])?((?:{ATOM})*)\)([?*]?)")
ESCAPES = {"n": "\n", "s": " ", "t": "\t"}


def read_stated_reasoning(fields: Mapping[str, Field]) -> Markers | None:
    for field in (fields[name] for name in REASONING_FIELDS if name in fields):
        try:
            opener, close = _write_text(field, "open"), _write_text(field, "close")
        except UnreadableTemplate:
            return None
        if opener.strip() and close.strip():
            return Markers(opener, close)
    return None


def read_stated_calls(field: Field) -> CallWriter:
    """Writes calls as the `tool_calls` field describes them."""

    def write(calls: Sequence[Arguments]) -> str:
        names = (FIRST_TOOL, SECOND_TOOL) if field.get("repeats") else (FIRST_TOOL,)
        return "".join(_call(field, *call) for call in zip(names, calls, strict=False))

    return write


def _call(field: Field, name: str, arguments: Arguments) -> str:
    opener, close = _write_text(field, "open", name=name), _write_text(field, "close")
    options = field.get("content_args", {})
    if field.get("content") == "xml-inline" and "tag_pattern" in options:
        values = {k: v if isinstance(v, str) else json.dumps(v) for k, v in arguments.items()}
        body = "".join(_write_text(options, "tag", key=k, value=v) for k, v in values.items())
    elif field.get("content") == "json" and not options:
        body = json.dumps(arguments if name in opener else {"name": name, "arguments": arguments})
    else:
        raise UnreadableTemplate("its response_template describes arguments in an unknown way")
    return opener + body + close


def _write_text(field: Field, anchor: str, **groups: str) -> str:
    """Writes the text of a literal anchor, or a shortest match of a pattern with its groups filled
    in."""
    if literal := field.get(anchor):
        return str(literal if isinstance(literal, str) else literal[0])

    def simplified(group: re.Match[str]) -> str:
        kind, body, is_optional = group[1] or "", group[2], group[3]
        if kind.startswith("?P"):
            return re.sub(r"(\W)", r"\\\1", groups.get(kind[3:-1], ""))
        return "" if is_optional or kind in ("?=", "?!") else _pick_first_choice(body)

    source, count = field.get(f"{anchor}_pattern", ""), 1
    while count:
        source, count = GROUP.subn(simplified, source)
    atoms = re.findall(rf"(?s)({ATOM})([?*+]?)\??", _pick_first_choice(source))
    return "".join(_pick_character(atom) for atom, repeat in atoms if repeat in ("", "+"))


def _pick_first_choice(source: str) -> str:
    atoms = re.findall(f"(?s){ATOM}", source)
    return "".join(atoms[: atoms.index("|")] if "|" in atoms else atoms)


def _pick_character(atom: str) -> str:
    if atom in ("^", "$"):
        return ""
    if atom[0] in ".[" or re.fullmatch(r"\\[^\Wnst_]", atom):
        raise UnreadableTemplate("its response_template has a pattern with no single reading")
    return ESCAPES.get(atom[1], atom[1]) if atom[0] == "\\" else atom
