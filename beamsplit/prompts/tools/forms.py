"""The text that a model writes around a call's name and arguments."""

import json
import re
from collections.abc import Iterable
from dataclasses import dataclass

from beamsplit.conversation import ToolCall
from beamsplit.prompts.tools.pairs import Pairs

# These private-use characters stand for the parts of a form's text that vary.
NAME_PLACEHOLDER = "\ue000"
"""The tool's name, where a form writes it a second time."""
ID_PLACEHOLDER = "\ue001"
"""The call's id or number."""


@dataclass(frozen=True)
class Form:
    """Calls are `open before NAME middle ARGUMENTS (join NAME middle ARGUMENTS)* close`."""

    open: str
    before: str
    middle: str
    join: str
    """Empty if a reply holds one call at most."""
    close: str = ""
    pairs: Pairs | None = None
    """How the arguments are written, unless they are a JSON object."""

    @property
    def is_json(self) -> bool:
        """Whether the name and the arguments are members of one JSON object."""
        return self.middle.startswith(",")

    @property
    def literals(self) -> tuple[str, ...]:
        own = (self.open, self.before, self.middle, self.join, self.close)
        return (*own, *(self.pairs.literals if self.pairs else ()))

    def spell(self, name: str) -> str:
        return json.dumps(name, ensure_ascii=False) if self.is_json else name

    def header(self, name: str, number: int = 0) -> str:
        """Writes everything that comes before a call's arguments, after any earlier call."""
        start = self.join if number and self.join else self.open + self.before
        text = start + self.spell(name) + self.middle
        return text.replace(NAME_PLACEHOLDER, name).replace(ID_PLACEHOLDER, str(number))

    def write(self, calls: Iterable[ToolCall]) -> str:
        body = "".join(
            self.header(call.name, number)
            + (self.pairs.write(call.arguments) if self.pairs else call.arguments)
            for number, call in enumerate(calls)
        )
        return body + self.close.replace(ID_PLACEHOLDER, "0") if body else ""


def split_pieces(literal: str) -> list[str]:
    """Cuts a form's text into markers, JSON punctuation, keys, placeholders and line breaks."""
    slots = NAME_PLACEHOLDER + ID_PLACEHOLDER
    cuts = rf'(<[^<>{slots}]+>|\[/?[A-Z_]+\]|"\w+"|[:,;] ?|[{{}}\[\]()\n{slots}])'
    return [piece for piece in re.split(cuts, literal) if piece]
