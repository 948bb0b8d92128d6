"""Checks a learnt record by parsing what its template writes."""

import json
from typing import Any

from beamsplit.prompts.learning.calls import CallWriter
from beamsplit.prompts.learning.probe import FIRST_TOOL, SECOND_TOOL, UnreadableTemplate
from beamsplit.prompts.parsing.events import CallArguments, CallStart
from beamsplit.prompts.parsing.expected import Expected
from beamsplit.prompts.parsing.pairs import ArgumentTypes
from beamsplit.prompts.parsing.parser import ReplyParser
from beamsplit.prompts.tools.dialects import Dialect
from beamsplit.prompts.tools.pairs import TYPES

EVERY_TYPE: dict[str, Any] = {
    "text": "two words",
    "digits": "12",
    "count": -3,
    "ratio": 0.5,
    "flag": False,
    "list": ["a", 1, True],
    "map": {"inner": {"key": "b"}},
}


def check(dialect: Dialect, write: CallWriter) -> None:
    """Raises `UnreadableTemplate` unless the calls that `write` makes come back as they went in."""
    calls = [(FIRST_TOOL, EVERY_TYPE), (SECOND_TOOL, {"count": 1})][: 2 if dialect.form.join else 1]
    reply = write([arguments for _, arguments in calls])
    for stop in dialect.stops:
        reply = reply.partition(stop)[0]
    if _parse(reply if dialect.calls_apart else dialect.answer.open + reply, dialect) != calls:
        raise UnreadableTemplate("its own rendering of a call does not parse back to that call")


def _parse(reply: str, dialect: Dialect) -> list[tuple[str, Any]] | None:
    """Parses a reply's calls. Returns None if it holds anything but calls with valid arguments."""
    types: ArgumentTypes = {
        key: frozenset([TYPES[type(value)]]) for key, value in EVERY_TYPE.items()
    }
    tools = {FIRST_TOOL: types, SECOND_TOOL: types}
    parser = ReplyParser(
        Expected(dialect, frozenset(tools), calls_alone=dialect.calls_alone, types=tools)
    )
    calls: list[list[str]] = []
    for event in [*parser.feed(reply), *parser.finish()]:
        if isinstance(event, CallStart):
            calls.append([event.name, ""])
        elif isinstance(event, CallArguments):
            calls[-1][1] += event.text
        else:
            return None
    try:
        return [(name, json.loads(arguments)) for name, arguments in calls]
    except ValueError:
        return None
