"""Reads a custom tool's input out of the JSON arguments that the model writes, as they arrive."""

import json
import re

from beamsplit.conversation import CUSTOM_INPUT

OPENING = re.compile(rf'\s*\{{\s*"{CUSTOM_INPUT}"\s*:\s*"')
HEX = "[0-9a-fA-F]"
# The first half of a surrogate pair waits until it is known whether the second follows.
WHOLE_CHARACTERS = re.compile(
    rf"""(?:
        [^"\\]+
        | \\["\\/bfnrt]
        | \\u[dD][89abAB]{HEX}{{2}} (?: \\u[dD][c-fC-F]{HEX}{{2}} | (?=[^\\]|\\[^u]|\\u.{{4}}) )
        | \\u(?![dD][89abAB]){HEX}{{4}}
    )*+""",
    re.VERBOSE,
)
SURROGATE = re.compile("[\ud800-\udfff]")


class InputReader:
    def __init__(self) -> None:
        self._unread = ""
        self._is_open = False

    def feed(self, arguments: str) -> str:
        """Takes the next piece of the arguments, and returns the input that it completes."""
        self._unread += arguments
        if not self._is_open:
            if not (opening := OPENING.match(self._unread)):
                return ""
            self._is_open, self._unread = True, self._unread[opening.end() :]
        whole = WHOLE_CHARACTERS.match(self._unread)
        assert whole
        self._unread = self._unread[whole.end() :]
        return SURROGATE.sub("\ufffd", json.loads(f'"{whole[0]}"', strict=False))

    def finish(self) -> str:
        """Returns, unchanged, whatever an engine with no grammars wrote that is not such JSON."""
        return "" if self._is_open and self._unread.startswith('"') else self._unread
