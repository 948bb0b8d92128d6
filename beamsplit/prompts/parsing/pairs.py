"""Turns arguments that are written as key and value pairs into JSON, as they arrive.

The readers are generators that yield whenever they need more text.
"""

import json
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from functools import cache
from typing import TypeVar

import regex

from beamsplit.prompts.tools.forms import Form, split_pieces
from beamsplit.prompts.tools.pairs import JSON_WORDS, PYTHON_WORDS, TYPES, Pairs

T = TypeVar("T")
Reader = Generator[None, None, T]
ArgumentTypes = Mapping[str | None, frozenset[str]]
"""The JSON types that each argument of a tool may have. `None` stands for any unlisted key."""

ANY_TYPE = frozenset(TYPES.values())
WORDS = JSON_WORDS | PYTHON_WORDS
NUMBER = regex.compile(r"-?(?:0|[1-9][0-9]*)(?P<fraction>(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?)")
ESCAPES = dict(zip("\"'\\/bfnrt", "\"'\\/\b\f\n\r\t", strict=True))
_compiled = cache(regex.compile)


class _Input:
    """Text that arrives in pieces, and the JSON that has been made from it so far."""

    def __init__(self, text: str = "") -> None:
        self.text, self.at = text, 0
        self.output: list[str] = []

    def peek(self) -> Reader[str]:
        """Returns the next character that is not white space."""
        while True:
            while self.at < len(self.text):
                if not self.text[self.at].isspace():
                    return self.text[self.at]
                self.at += 1
            yield

    def sees(self, literal: str) -> Reader[bool]:
        while literal.startswith(seen := self.text[self.at : self.at + len(literal)]):
            if seen == literal:
                return True
            yield
        return False

    def take(self, literal: str) -> Reader[bool]:
        found = yield from self.sees(literal)
        self.at += len(literal) if found else 0
        return found

    def until(self, pattern: str, sink: Callable[[str], object]) -> Reader[str]:
        """Gives `sink` the text before the next match, and returns the match."""
        while True:
            match = _compiled(pattern).search(self.text, self.at, partial=True)
            sink(self.text[self.at : match.start() if match else None])
            self.at = match.start() if match else len(self.text)
            if match and not match.partial:
                self.at = match.end()
                return match[0]
            yield

    def read_until(self, pattern: str) -> Reader[tuple[str, str]]:
        chunks: list[str] = []
        ending = yield from self.until(pattern, chunks.append)
        return "".join(chunks), ending

    def write_escaped(self, text: str) -> None:
        self.output.append(json.dumps(text, ensure_ascii=False)[1:-1])


class PairsReader:
    """Reads one call's arguments. It stops just before the text that closes the call."""

    def __init__(self, form: Form, pairs: Pairs, types: ArgumentTypes) -> None:
        self._pairs, self._types = pairs, types
        self._closer = next(iter(split_pieces(form.close.strip())), "").strip()
        self._input = _Input()
        self._steps = self._read_arguments()

    def read(self, text: str, at: int) -> tuple[str, int, bool]:
        """Returns the JSON for `text[at:]`, how far it read, and whether the arguments ended."""
        source = self._input
        source.text, source.at = text, at
        ended = next(self._steps, True) is True
        output, source.output = "".join(source.output), []
        return output, source.at, ended

    def _read_arguments(self) -> Reader[None]:
        source, pairs, comma = self._input, self._pairs, ""
        source.output.append("{")
        while (yield from self._at_argument()):
            key, middle = yield from self._read_key()
            source.output.append(f"{comma}{json.dumps(key, ensure_ascii=False)}: ")
            yield from self._read_value(key, middle)
            yield from source.peek()
            yield from source.take(pairs.separator.strip())
            comma = ", "
        source.output.append("}")

    def _at_argument(self) -> Reader[bool]:
        yield from self._input.peek()
        if before := self._pairs.before.lstrip():
            return (yield from self._input.take(before))
        return not (yield from self._input.sees(self._closer))

    def _read_key(self) -> Reader[tuple[str, str]]:
        middles = {middle.rstrip() or middle: middle for _, middle in self._pairs.middles}
        pattern = "|".join(map(regex.escape, sorted(middles, key=len, reverse=True)))
        key, middle = yield from self._input.read_until(pattern)
        # A listed key may itself hold the text that ends a key.
        while key not in self._types and any(k and k.startswith(key + middle) for k in self._types):
            more, ending = yield from self._input.read_until(pattern)
            key, middle = key + middle + more, ending
        yield from self._input.take(middles[middle].removeprefix(middle))
        return key, middles[middle]

    def _read_value(self, key: str, middle: str) -> Reader[None]:
        source, pairs = self._input, self._pairs
        after = pairs.after.strip()
        space = pairs.after[: pairs.after.find(after)]
        ending = f"(?:{regex.escape(space)})?{regex.escape(after)}"
        types = frozenset(name for name, text in pairs.middles if text == middle)
        if pairs.hides_types:
            types = self._types.get(key) or self._types.get(None) or ANY_TYPE
        if not (pairs.raw_strings and "string" in types):
            yield from _read_literal(source, pairs.notation.quote)
            if after:
                yield from source.read_until(ending)
        elif types == {"string"} or not pairs.hides_types:
            source.output.append('"')
            yield from source.until(ending, source.write_escaped)
            source.output.append('"')
        else:
            text, _ = yield from source.read_until(ending)
            source.output.append(_convert_type(text, types, pairs.notation.quote))


def _convert_type(text: str, types: frozenset[str], quote: str) -> str:
    """Reads unquoted text as another of the allowed types if it can, or else as a string."""
    if text in WORDS and TYPES[type(WORDS[text])] in types:
        return json.dumps(WORDS[text])
    number = NUMBER.fullmatch(text)
    if number and ("number" in types or ("integer" in types and not number["fraction"])):
        return text
    if {"[": "array", "{": "object"}.get(text[:1]) in types:
        source = _Input(text)
        is_whole = next(_read_literal(source, quote), True) and source.at == len(text)
        with suppress(ValueError, RecursionError):
            if is_whole and json.loads(converted := "".join(source.output)) is not None:
                return converted
    return json.dumps(text, ensure_ascii=False)


def _read_literal(source: _Input, quote: str) -> Reader[None]:
    """Reads one value in JSON's notation, Python's, or one with its own quote and bare keys."""
    brackets: list[str] = []
    is_key = False
    while True:
        character = yield from source.peek()
        if character in "[{" or (brackets and character in "]},:"):
            source.at += 1
            source.output.append(character + " " * (character in ",:"))
            if character in "[{":
                brackets.append(character)
            elif character in "]}":
                brackets.pop()
            is_key = character in "{," and brackets[-1] == "{"
        elif character in "\"'":
            source.at += 1
            yield from _read_escaped_string(source, character)
        elif (yield from source.take(quote)):
            source.output.append('"')
            yield from source.until(regex.escape(quote), source.write_escaped)
            source.output.append('"')
        else:
            yield from _read_word(source, is_key, is_nested=bool(brackets))
        if not brackets:
            return


def _read_word(source: _Input, is_key: bool, is_nested: bool) -> Reader[None]:
    # Inside brackets a word ends only at what `_read_literal` consumes, so reading always advances.
    delimiter = ":" if is_key else r"[\s\]},]" if is_nested else r"[^\w.+-]"
    word, ending = yield from source.read_until(delimiter)
    source.at -= len(ending)
    if not is_key and NUMBER.fullmatch(word):
        source.output.append(word)
    else:
        value = word.strip() if is_key else WORDS.get(word, word)
        source.output.append(json.dumps(value, ensure_ascii=False))


def _read_escaped_string(source: _Input, quote: str) -> Reader[None]:
    source.output.append('"')
    pattern = rf"{quote}|\\(?:u[0-9a-fA-F]{{4}}|[^u]|u(?=[0-9a-fA-F]{{0,3}}[^0-9a-fA-F]))"
    while (escape := (yield from source.until(pattern, source.write_escaped))) != quote:
        if len(escape) > 2:
            source.output.append(escape)
        else:
            source.write_escaped(ESCAPES.get(escape[1], escape))
    source.output.append('"')
