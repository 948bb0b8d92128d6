"""Two small readers of text that arrives in pieces."""

import re

OUTSIDE_STRING = re.compile(r'[{}"]')
INSIDE_STRING = re.compile(r'["\\]')


class ObjectScanner:
    """Finds where a JSON object ends, so that a marker inside one of its strings is only text."""

    def __init__(self) -> None:
        self._depth = 0
        self._in_string = False
        self._escaped = False

    def end_in(self, text: str, at: int) -> int | None:
        """Returns where the object ends, or None if it continues. `at` must be inside `text`."""
        at += self._escaped
        while match := (INSIDE_STRING if self._in_string else OUTSIDE_STRING).search(text, at):
            at = match.end()
            if match[0] == "\\":
                at += 1
            elif match[0] == '"':
                self._in_string = not self._in_string
            else:
                self._depth += 1 if match[0] == "{" else -1
                if self._depth == 0:
                    return at
        self._escaped = at > len(text)
        return None


class Trimmer:
    """Holds white space back until more text follows it, since a marker may follow instead."""

    def __init__(self) -> None:
        self._held: list[str] = []
        self._started = False
        self._trim_start = False

    def trim_start(self) -> None:
        """Drops leading white space as well, unless some text has already passed."""
        if not self._started:
            self._trim_start = True
            self._held.clear()

    def take(self, text: str) -> str:
        if self._trim_start and not self._started:
            text = text.lstrip()
        body = text.rstrip()
        ready = self.release() + body if body else ""
        self._started |= bool(body)
        if len(body) < len(text):
            self._held.append(text[len(body) :])
        return ready

    @property
    def held(self) -> str:
        return "".join(self._held)

    def release(self) -> str:
        held = self.held
        self._held.clear()
        return held
