"""Encodes prompts so that only the template, and never a client, can write a control token.

Client text is *shielded* before rendering: a mark goes inside each control token that it spells,
so that the spelling no longer matches. The marks come out again as the prompt is encoded.
"""

import re
import secrets
from collections.abc import Iterable, Mapping
from itertools import accumulate, groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from beamsplit.errors import InvalidRequest, quote
from beamsplit.prompts.token_cache import TokenCache

MARK = "\ud800"
"""A lone surrogate, which is replaced in client text and so is never mistaken for it."""
LONE_SURROGATE = re.compile("[\ud800-\udfff]")
"""What is left of an emoji when a client cuts a UTF-16 string in the middle of it."""
LONG_TEXT = 4096
MANY_TOKENS = 32_768


def check_unicode(text: str, param: str) -> None:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InvalidRequest(
            f"{param} holds the lone surrogate {quote(text[error.start])}; send valid Unicode",
            param,
        ) from None


def unmark(text: str) -> str:
    return text.replace(MARK, "")


class Tokens:
    """A tokenizer and its control tokens. Thread-safe."""

    def __init__(self, tokenizer: Any, markup: str) -> None:
        """`markup` is any text, such as the template, that shows which added tokens are markers."""
        self._tokenizer = tokenizer
        added = tokenizer.added_tokens_decoder
        controls = {i: token for i, token in added.items() if _is_control(token, markup)}
        self.controls: dict[str, int] = {token.content: i for i, token in controls.items()}
        self._prefixes = {text[:end] for text in self.controls for end in range(1, len(text))}
        self._longest = max(map(len, self.controls), default=0)
        self._starts = {text[0] for text in self.controls}
        self._start = re.compile(_any_of(self._starts))
        self._control = re.compile(_any_of(self.controls))
        self._first_character = re.compile(_any_of(self.controls, ahead=True))
        self._backend: Tokenizer | None = getattr(tokenizer, "backend_tokenizer", None)
        if self._backend is not None:
            self._backend.no_truncation()
            self._backend.no_padding()
        self._literal = _LiteralTokenizer(self._backend, controls) if self._backend else None
        self._cache = TokenCache(self._encode_whole, self._control, added.values())

    def ids_of(self, spellings: Iterable[str]) -> frozenset[int]:
        return frozenset(self.controls[text] for text in spellings if text in self.controls)

    def shield(self, text: str) -> str:
        """Marks the control tokens that the text spells, or may begin to."""
        if not text.isascii():
            text = LONE_SURROGATE.sub("\ufffd", text)
        if not any(map(text.__contains__, self._starts)):
            return text
        text = self._first_character.sub(rf"\g<0>{MARK}", text)
        # The text may end with the start of a token, which the next text could complete.
        trimmed = text.rstrip()
        for start in self._start.finditer(trimmed, max(0, len(trimmed) - self._longest)):
            if trimmed[start.start() :] in self._prefixes:
                return text[: start.end()] + MARK + text[start.end() :]
        return text

    def shield_json(self, value: Any) -> Any:
        if isinstance(value, str):
            return self.shield(value)
        if isinstance(value, Mapping):
            return {self.shield(k): self.shield_json(v) for k, v in value.items()}
        if isinstance(value, list | tuple):
            return [self.shield_json(item) for item in value]
        return value

    def find_typed_control(self, shielded: str) -> str | None:
        """Finds the first control token whose text came from a client and not from the template."""
        text = unmark(shielded)
        for end in accumulate(map(len, shielded.split(MARK)[:-1])):
            if match := self._control.match(text, end - 1):
                return match[0]
        return None

    def encode(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        """Encodes as the tokenizer does, so a control token's text becomes that token."""
        if self._backend is None:
            return list(self._tokenizer.encode(text, add_special_tokens=add_special_tokens))
        return _encode(self._backend, text, add_special_tokens)

    def decode(self, ids: Iterable[int]) -> str:
        listed = list(ids)
        if self._backend is not None and len(listed) > MANY_TOKENS:
            # Only the batch calls release the GIL.
            return str(self._backend.decode_batch([listed], skip_special_tokens=False)[0])
        return str(self._tokenizer.decode(listed, clean_up_tokenization_spaces=False))

    def encode_shielded(self, shielded: str) -> list[int]:
        # A tokenizer that is written in Python may split its text in any way.
        return (self._cache.encode if self._backend else self._encode_whole)(shielded)

    def _encode_whole(self, shielded: str) -> list[int]:
        if (typed := self.find_typed_control(shielded)) is None:
            return self.encode(unmark(shielded))
        if self._literal is None:
            raise InvalidRequest(
                f"this model's tokenizer cannot take {quote(typed)} as text; remove it", "messages"
            )
        aliases = self._literal.aliases
        return self._literal.encode(unmark(self._control.sub(lambda m: aliases[m[0]], shielded)))


class _LiteralTokenizer:
    """A copy that reads control tokens' spellings as text, and knows the tokens by secret aliases.

    The prompt is still encoded in one piece, so whatever the tokenizer does about spaces next to
    an added token, or at the start of the text, it does here too.
    """

    def __init__(self, backend: Tokenizer, controls: Mapping[int, AddedToken]) -> None:
        self._copy = Tokenizer.from_str(backend.to_str())
        self._copy.add_special_tokens([_copy_token(t, t.content, True) for t in controls.values()])
        self._copy.encode_special_tokens = True
        secret = secrets.token_hex(12)
        self.aliases = {token.content: f"<{secret}:{i}>" for i, token in controls.items()}
        self._copy.add_tokens(
            [_copy_token(t, self.aliases[t.content], False) for t in controls.values()]
        )
        self._true_ids: dict[int | None, list[int]] = {}
        for token_id, token in controls.items():
            self._true_ids[self._copy.token_to_id(self.aliases[token.content])] = [token_id]
            # A Unigram vocabulary can reach a control token without matching it as an added one.
            letters = [i for i in map(self._copy.token_to_id, token.content) if i is not None]
            if len(letters) == len(token.content):
                self._true_ids[token_id] = letters

    def encode(self, text: str) -> list[int]:
        ids = _encode(self._copy, text, add_special_tokens=False)
        return [true_id for i in ids for true_id in self._true_ids.get(i, (i,))]


def _encode(backend: Tokenizer, text: str, add_special_tokens: bool) -> list[int]:
    if len(text) < LONG_TEXT:
        return list(backend.encode(text, add_special_tokens=add_special_tokens).ids)
    # Only the batch calls release the GIL.
    return list(backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)[0].ids)


def _is_control(token: AddedToken, markup: str) -> bool:
    """Whether an added token is a control token.

    Some vocabularies add ordinary text too, such as runs of spaces or HTML tags."""
    text = token.content
    bracketed = text[:1] + text[-1:] in ("<>", "[]")
    return len(text) > 1 and (token.special or text[:2] == "<|" or (bracketed and text in markup))


def _copy_token(token: AddedToken, content: str, special: bool) -> AddedToken:
    return AddedToken(
        content,
        lstrip=token.lstrip,
        rstrip=token.rstrip,
        normalized=token.normalized,
        special=special,
    )


def _any_of(words: Iterable[str], ahead: bool = False) -> str:
    """Makes a pattern for the longest of `words`, as a trie so that a thousand cost little more
    than one.

    With `ahead`, it consumes only the first character."""
    branches = []
    for first, group in groupby(sorted(words, reverse=True), key=lambda word: word[:1]):
        rest = _any_of(word[1:] for word in group) if first else ""
        branches.append(re.escape(first) + (f"(?={rest})" if ahead else rest))
    return f"(?:{'|'.join(branches)})" if branches else "(?!)"
