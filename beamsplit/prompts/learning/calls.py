"""Derives a `Form` from the text that is written for one call and for two."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from beamsplit.prompts.learning.arguments import learn_pairs
from beamsplit.prompts.learning.probe import (
    ARGUMENTS,
    CALL_IDS,
    FIRST_KEY,
    FIRST_TOOL,
    NUMBER,
    SECOND_TOOL,
    Arguments,
    Probe,
    UnreadableTemplate,
)
from beamsplit.prompts.tools.forms import ID_PLACEHOLDER, NAME_PLACEHOLDER, Form, split_pieces

CallWriter = Callable[[Sequence[Arguments]], str]
"""Writes a reply that calls the first tool, and then the second, with the given arguments."""

DISTINCTIVE = re.compile(r'<.+|\[/?[A-Z_]+\]|"\w+"')
JSON_ARGUMENTS = re.compile(rf'\{{\s*"{FIRST_KEY}"\s*:\s*{NUMBER}\s*\}}')


def learn_form(write: CallWriter, probe: Probe) -> Form:
    """Learns how a template writes calls.

    The form's `open` is left empty, and its `close` runs to the end of the turn."""
    before, found, after_name = write([ARGUMENTS]).partition(FIRST_TOOL)
    if not found or FIRST_KEY not in after_name:
        raise UnreadableTemplate("a call's name does not come before its arguments")
    if arguments := JSON_ARGUMENTS.search(after_name):
        middle, pairs = after_name[: arguments.start()], None
        close = after_name[arguments.end() :]
    else:
        middle, pairs, close = learn_pairs(lambda values: write([values]), probe)
    if FIRST_TOOL in close:
        raise UnreadableTemplate("a call's name is repeated after its arguments")

    # Two calls start as one does, up to the end of the first one's arguments.
    first = before + FIRST_TOOL + after_name.removesuffix(close)
    both = write([ARGUMENTS, ARGUMENTS])
    join, found, _ = both.removeprefix(first).partition(SECOND_TOOL)
    if found and both.startswith(first):
        # Some templates close the list of calls only when it has several.
        close = both.rpartition(str(NUMBER))[2].removeprefix(first.rpartition(str(NUMBER))[2])
    else:
        join = ""

    if before.endswith('"') and middle.startswith('",'):
        before, middle, join = before[:-1], middle[1:], join[:-1]
    before, middle, join, close = (
        _insert_placeholders(t, probe) for t in (before, middle, join, close)
    )
    return Form("", before, middle, join, close, pairs)


def add_opener(form: Form) -> Form:
    """Moves the start of `before` to `open`, as the marker that announces a call."""
    before = form.before.lstrip()
    if not before:
        raise UnreadableTemplate("nothing marks the start of a call")
    parts = split_pieces(before)
    # A word or a bracket is common in answers, so the opener runs on to the first tag or key.
    ends = (at + 1 for at, piece in enumerate(parts) if DISTINCTIVE.fullmatch(piece))
    opener = "".join(parts[: next(ends, None)]).rstrip()
    return replace(form, open=opener, before=before.removeprefix(opener))


def is_plain_text(opener: str) -> bool:
    """Whether an answer could hold the opener by chance, so that it counts only at the start."""
    return opener[0] in "[{" and not DISTINCTIVE.match(opener)


def _insert_placeholders(text: str, probe: Probe) -> str:
    """Marks the positions of a call's id, its number and its repeated name."""
    for call_id in CALL_IDS:
        text = text.replace(call_id, ID_PLACEHOLDER)
    words = probe.words(text.replace(FIRST_TOOL, NAME_PLACEHOLDER))
    return "".join(ID_PLACEHOLDER if word in ("0", "1", "2") else word for word in words)
