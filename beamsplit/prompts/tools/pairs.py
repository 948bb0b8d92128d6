"""Arguments written as key and value pairs: in XML-like tags, or as in a Python call."""

import json
from dataclasses import dataclass
from typing import Any

TYPES = {
    str: "string",
    int: "integer",
    float: "number",
    bool: "boolean",
    type(None): "null",
    list: "array",
    dict: "object",
}
"""JSON Schema's name for each type of value."""
JSON_WORDS = {"true": True, "false": False, "null": None}
PYTHON_WORDS = {"True": True, "False": False, "None": None}


@dataclass(frozen=True)
class Notation:
    """How a value is written, as a departure from JSON."""

    quote: str = '"'
    """`'` allows Python's strings beside JSON's. Any other delimiter holds unescaped text."""
    bare_keys: bool = False
    python_words: bool = False
    """Whether `True`, `False` and `None` are allowed beside JSON's words."""

    @property
    def escapes(self) -> bool:
        return self.quote in "\"'"

    @property
    def words(self) -> dict[str, bool | None]:
        return JSON_WORDS | PYTHON_WORDS if self.python_words else JSON_WORDS

    def write(self, value: Any) -> str:
        if isinstance(value, str) and not self.escapes:
            return self.quote + value + self.quote
        comma, colon = (",", ":") if self.bare_keys else (", ", ": ")
        if isinstance(value, list):
            return f"[{comma.join(map(self.write, value))}]"
        if isinstance(value, dict):
            members = (self.key(key) + colon + self.write(item) for key, item in value.items())
            return f"{{{comma.join(members)}}}"
        return json.dumps(value, ensure_ascii=False)

    def key(self, key: str) -> str:
        return key if self.bare_keys else self.write(key)


@dataclass(frozen=True)
class Pairs:
    """Each argument is `before KEY middle VALUE after`, with `separator` between two of them."""

    before: str
    middles: tuple[tuple[str, str], ...]
    """The text between a key and its value, for each type of value."""
    after: str
    separator: str
    raw_strings: bool
    """Whether a string argument is written as it is, with no quotes, up to `after`."""
    notation: Notation = Notation()

    @property
    def literals(self) -> tuple[str, ...]:
        middles = dict(self.middles).values()
        return (self.before, *middles, self.after, self.separator, self.notation.quote)

    @property
    def hides_types(self) -> bool:
        """Whether only the tool's schema can tell the string `3` from the number."""
        return self.raw_strings and self.middle("string") == self.middle("integer")

    def middle(self, type_name: str) -> str:
        return dict(self.middles)[type_name]

    def write(self, arguments: str) -> str:
        """Takes the arguments as JSON. Text that is not an object becomes one argument."""
        try:
            values = dict(json.loads(arguments).items())
            return self.separator.join(
                self._write_pair(key, value) for key, value in values.items()
            )
        except (ValueError, AttributeError, RecursionError):
            return self._write_pair("arguments", arguments)

    def _write_pair(self, key: str, value: Any) -> str:
        is_raw = self.raw_strings and isinstance(value, str)
        text = value if is_raw else self.notation.write(value)
        return self.before + key + self.middle(TYPES[type(value)]) + text + self.after
