"""Reads operators' keys from a variable or a key file, and refuses text that is not a key."""

import os
import re
from collections.abc import Sequence
from pathlib import Path

from beamsplit.admission.teams.file import OTHER_HASH, PLACEHOLDER, read_bytes
from beamsplit.errors import ConfigError
from beamsplit.settings import IngressSettings

DEFAULT_VARIABLE = "BEAMSPLIT_API_KEYS"
KEY_FILE = "ingress.api_keys_file"
WORD = re.compile(r"[^\s,]+")
COMMENT = re.compile(r"(?<!\S)#.*")
# A word this long is taken for a key, even if it has only letters.
LONG_KEY = 16
PHRASE = re.compile(r"[A-Za-z]+([-_.][A-Za-z]+)+")
RANDOM = re.compile(r"(?=.*\d).{8,}")
# What other file formats put around a key. Each would be a key that anyone could guess.
NOT_KEYS = {
    r".*[^!-~].*": "a character that is not ASCII",
    r"[\W_]+|\d{1,3}[.)]": "a list's marker, or other punctuation",
    r"export|set|[\w.-]*(?i:keys?|tokens?)=.*|[A-Z][A-Z_]{2,14}=.*": "a variable's assignment",
    r".*:|[^@]+@[\w-]+(\.[a-z]+)+|(?i:(api_?)?keys?|bearer)": "a name, a label or a heading",
    r"""["'`\[{<(].*|.*["'`\]}]|(//|;).*""": "quotes, brackets or another format's comment",
    PLACEHOLDER.pattern: "a variable, which is not expanded",
    f"(?i:{OTHER_HASH.pattern}).*": "a hash, which only a teams file takes",
}


def read_keys(settings: IngressSettings) -> list[str]:
    """Reads the operators' keys.

    There are none only if no secret is configured. A missing or empty secret is an error."""
    keys = read_variable(settings)
    if path := settings.api_keys_file:
        keys += parse_key_file(read_bytes(path, KEY_FILE), path)
    return keys


def read_variable(settings: IngressSettings) -> list[str]:
    variable = settings.api_keys_env or DEFAULT_VARIABLE
    if not settings.api_keys_env and variable not in os.environ:
        return []
    if not (keys := WORD.findall(os.environ.get(variable, ""))):
        raise ConfigError(
            f"the variable {variable} holds no API key; put one there, or stop configuring it"
        )
    if found := _find_other_syntax(keys):
        raise ConfigError(
            f"the variable {variable} has {found}; write only keys, separated by commas"
        )
    return keys


def parse_key_file(data: bytes, path: Path) -> list[str]:
    """Parses a file of keys. No message quotes the file, since any word in it may be a key."""
    try:
        lines = data.decode("utf-8-sig").splitlines()
    except UnicodeError:
        raise ConfigError(f"{KEY_FILE}: cannot read {path}: it is not UTF-8") from None
    rows = [WORD.findall(COMMENT.sub("", line)) for line in lines]
    keys = [word for words in rows for word in words]
    has_long_key = any(len(key) >= LONG_KEY and RANDOM.fullmatch(key) for key in keys)
    for number, words in enumerate(rows, 1):
        if found := _find_other_syntax(words) or _find_label(words, has_long_key):
            raise ConfigError(
                f"{KEY_FILE}: {path}, line {number}: it has {found}; write one key on each line, "
                "and put anything else after a '#'"
            )
    if not keys:
        raise ConfigError(
            f"{KEY_FILE}: {path} holds no API key, so it admits no one; put one there"
        )
    return keys


def _find_other_syntax(words: Sequence[str]) -> str | None:
    matches = (
        what for word in words for form, what in NOT_KEYS.items() if re.fullmatch(form, word)
    )
    return next(matches, None)


def _find_label(words: Sequence[str], has_long_key: bool) -> str | None:
    """Finds a word that looks like a key's label, as in `ann KEY`, `team1,KEY` or `ann` above one.

    `has_long_key` is about the whole file. A label is plainer or much shorter than the keys."""
    longest = max(map(len, words), default=0)
    is_beside_key = any(RANDOM.fullmatch(word) for word in words)
    for word in words:
        is_short = len(word) < LONG_KEY
        is_plain = (
            is_short and word.isalpha() and (has_long_key or is_beside_key or longest >= LONG_KEY)
        )
        is_phrase = is_beside_key and PHRASE.fullmatch(word)
        if is_plain or is_phrase or (is_beside_key and is_short and 2 * len(word) < longest):
            return "a plain word beside a key, which looks like a name"
    return None
