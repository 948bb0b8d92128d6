"""Finds the keys that a faulty file still holds, so that a typo cannot keep a removed key alive.

The file does not parse, so this reads it word by word. The result is only ever used to take keys
away from the last good file, so a word that is wrongly taken for a key admits no one.
"""

import difflib
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from beamsplit.admission.teams.file import HASH_PREFIX, digest_of

# Someone who comments a key out in another language's way means to remove it too.
COMMENT = re.compile(r"(?<![^\s\]}])(#|//|;)[^\r\n]*")
QUOTED_FIELD = re.compile(r"""["']([\w-]+)["']\s*:""")
FIELD = re.compile(r"\{?([A-Za-z_][A-Za-z_-]*)(:.*)?")
WRAPPING = "[]{}\"'"


def find_held_in_key_file(data: bytes) -> set[bytes]:
    words = _split_words(data)
    return _digest_all([*words, *(word.partition("=")[2] for word in words)])


def find_held_in_teams_file(data: bytes) -> set[bytes]:
    return _digest_all(_list_under_keys(_split_words(data)))


def _split_words(data: bytes) -> list[str]:
    # Keys are ASCII, so dropping every other byte leaves them whole in any encoding.
    text = data.replace(b"\0", b"").decode("ascii", "ignore")
    return re.findall(r"[^\s,]+", QUOTED_FIELD.sub(r" \1: ", COMMENT.sub("", text)))


def _list_under_keys(words: Iterable[str]) -> Iterator[str]:
    """Yields the words after `keys`, even misspelt, and not those after `revoked:` or `name:`."""
    is_key = False
    for word in words:
        field = FIELD.fullmatch(word)
        if field and difflib.get_close_matches(field[1].lower(), ["keys"], cutoff=0.75):
            is_key = True
            yield word.partition(":")[2]
        elif field and field[2] == ":":
            is_key = False
        if is_key:
            yield word


def _digest_all(words: Iterable[str]) -> set[bytes]:
    digests = set()
    for word in words:
        bare = word.strip(WRAPPING)
        for key in {word, bare, bare.strip("-:")}:
            digests.add(digest_of(key.encode()))
            if key.lower().startswith(HASH_PREFIX):
                with suppress(ValueError):
                    digests.add(bytes.fromhex(key[len(HASH_PREFIX) :]))
    return digests
