"""The rules of one Lark grammar, and the ways to write a model's markers in it.

llguidance's lexer is greedy and never backtracks, and its regexes never match an added token.
So text is always cut into the same small lexemes, and added tokens are named by their ids.
"""

import json
import re
from collections.abc import Iterable, Mapping

from llguidance import regex_to_lark

from beamsplit.prompts.tools.forms import ID_PLACEHOLDER, split_pieces

ANYTHING = "(?s:.*)"


class Rules:
    def __init__(self, controls: Mapping[str, int]) -> None:
        self._controls = controls
        self._bodies: dict[str, str] = {}
        self._names: dict[tuple[str, str, str], str] = {}
        self._parts: dict[str, list[str]] = {}

    def __setitem__(self, name: str, body: str) -> None:
        self._bodies[name] = body

    def lines(self) -> list[str]:
        return [f"{name}: {body}" for name, body in self._bodies.items()]

    def new_name(self, stem: str, options: str = "") -> str:
        name = f"{stem}_{len(self._bodies)}"
        self._bodies[name + options] = ""
        return name

    def add(self, stem: str, body: str, options: str = "") -> str:
        """Names `body`, once however often it is added. An upper-case stem makes a terminal."""
        if (key := (stem, body, options)) not in self._names:
            self._names[key] = name = self.new_name(stem, options)
            self._bodies[name + options] = body
        return self._names[key]

    def tokens_in(self, text: str) -> list[str]:
        return [part for part in self._split(text) if part in self._controls]

    def token(self, marker: str) -> str:
        return f"<[{self._controls[marker]}]>"

    def exact(self, text: str) -> str:
        return " ".join(self._write_lexeme(piece) for piece in self._list_pieces(text))

    def lenient(self, text: str) -> str:
        """Writes an expression for `text` that allows the small differences in spacing models
        make."""
        return " ".join(map(self._write_lenient_lexeme, self._list_pieces(text)))

    def space_after(self, text: str) -> str:
        """Writes the space that may follow a marker.

        A SentencePiece model starts a new word after a marker that is an added token."""
        is_marker = text.endswith((">", "]")) and self._split(text)[-1] in self._controls
        return '" "? ' if is_marker else ""

    def up_to(self, terminal: str, marker: str, whole: bool = False) -> str:
        """Writes an expression for text that matches `terminal`, followed by `marker`.

        The text ends at the marker's head, or with `whole` at all of it, so it must exclude
        that."""
        first = marker if whole else marker[: marker.index(head(marker)) + len(head(marker))]
        if not (tokens := self.tokens_in(first)):
            start = self.add("until", f"{terminal} {string(first)}", "[lazy]")
        elif first := first.partition(tokens[0])[0]:
            start = self.add("UNTIL", f"{terminal} {string(first)}")
        else:
            start = terminal
        return f"{start} {self.exact(marker.removeprefix(first))}"

    def _split(self, text: str) -> list[str]:
        """Cuts the added tokens out of `text`."""
        if text not in self._parts:
            found = sorted((c for c in self._controls if c in text), key=len, reverse=True)
            parts = re.split(f"({'|'.join(map(re.escape, found))})", text) if found else [text]
            self._parts[text] = list(filter(None, parts))
        return self._parts[text]

    def _list_pieces(self, text: str) -> list[str]:
        parts = self._split(text)
        return [
            p for part in parts for p in ([part] if part in self._controls else split_pieces(part))
        ]

    def _write_lexeme(self, piece: str) -> str:
        if piece in self._controls:
            return self.token(piece)
        if piece == ID_PLACEHOLDER:
            return "/[A-Za-z0-9_-]{1,64}/"
        words = [piece] if piece[0] in '<>["' else re.findall(r"(?s)\w+|.", piece)
        return " ".join(map(string, words))

    def _write_lenient_lexeme(self, piece: str) -> str:
        """Writes a lexeme with lenient spacing.

        JSON is cut into the lexemes that %json uses, so that either may follow one `{`."""
        if piece in (": ", ", ", "; "):
            return f"/{piece}?/"
        space = r"/[ \n]/? " if piece in ("{", "]") else ""
        return f"{space}{self._write_lexeme(piece)} {self.space_after(piece)}".rstrip()


def head(marker: str) -> str:
    """Returns the first piece of a marker that is not white space."""
    return split_pieces(marker.strip())[0]


def pattern(source: str) -> str:
    return f"/{regex_to_lark(source, 'dw')}/"


def not_starting(source: str) -> str:
    """Writes a terminal to intersect with: any text that does not begin with a match of
    `source`."""
    return f"~{pattern(source + ANYTHING)}"


def string(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def either(choices: Iterable[str]) -> str:
    body = " | ".join(choices)
    return f"({body})" if body else ""


def any_number(choices: list[str]) -> str:
    return f"{either(choices)}*" if choices else ""


def optional(expression: str) -> str:
    return f"({expression})?" if expression else ""
