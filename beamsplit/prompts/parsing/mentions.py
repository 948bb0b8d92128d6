"""Tells a reasoning marker that a text only talks about from one that it uses."""

import re

FENCE = "```"
OPENING_QUOTE = re.compile(r"""(?:^|[\s(\[=])[`"']\Z""")
IN_SENTENCE = re.compile(r"[\w,] \Z")
SENTENCE_GOES_ON = re.compile(r" [a-z]|[.,;:?)…]")
LOOKAHEAD = 2
"""How many characters after a marker decide whether a sentence goes on."""
LONGEST_LINE = 1024


class Mentions:
    """Follows a text, which `add` takes in pieces. It does its work only when it is asked."""

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self.add = self._pieces.append
        self._line, self._fences, self._is_blank = "", 0, True
        self._named_opener = False

    @property
    def is_blank(self) -> bool:
        if self._is_blank:
            self._catch_up()
        return self._is_blank

    def is_mention(self, after: str, is_opener: bool, space: str = "") -> bool:
        """Whether a marker that comes next is in code, in quotes or in the middle of a sentence.

        `space` comes before the marker, but has not been added."""
        self._catch_up()
        earlier, _, line = (self._line + space).rpartition("\n")
        is_code = (self._fences + earlier.count(FENCE) + line.count("`")) % 2
        in_sentence = IN_SENTENCE.search(line[-2:]) and SENTENCE_GOES_ON.match(after)
        is_paired = self._named_opener and not (is_opener or earlier)
        found = bool(is_code or opens_quote(line) or in_sentence or is_paired)
        self._named_opener = found and is_opener
        return found

    def _catch_up(self) -> None:
        text = "".join([self._line, *self._pieces])
        self._pieces.clear()
        self._is_blank = self._is_blank and not text.strip()
        earlier, has_ended, line = text.rpartition("\n")
        self._fences += earlier.count(FENCE)
        self._named_opener &= not has_ended
        self._line = line[-LONGEST_LINE:]


def opens_quote(text: str) -> bool:
    return bool(OPENING_QUOTE.search(text, max(0, len(text) - 2)))
