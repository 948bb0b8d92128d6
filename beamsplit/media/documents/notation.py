"""How the text of a PDF or an Office file spells what plain letters cannot show."""

import re

# Until a text is finished, one of Unicode's noncharacters stands for each sign. Markdown's
# escapes and right-to-left reordering then leave the signs alone.
RAISED, LOWERED, MARK_END, NOTE, NOTE_END, STRUCK = "\ufdd0\ufdd1\ufdd2\ufdd3\ufdd4\ufdd5"
# Unicode's own raised digits would not do: many tokenizers turn them back into plain ones.
SIGNS = {RAISED: "^{", LOWERED: "_{", MARK_END: "}", NOTE: "[", NOTE_END: "]", STRUCK: "~~"}
# Unicode's own stand-in for an object. It holds the place of a picture in a finished text.
# It ends the text of a PDF's page that has a figure.
PICTURE = "\ufffc"
# These mean the same on the line, as in "1st".
PLAIN_WHEN_RAISED = frozenset(["", "st", "nd", "rd", "th", "®", "™", "©", "°"])
# The bullets and boxes of Wingdings and Symbol, which have private codes.
SYMBOLS = {
    "\uf06f": "☐",
    "\uf0a7": "▪",
    "\uf0a8": "☐",
    "\uf0b7": "•",
    "\uf0d8": "➢",
    "\uf0fb": "✗",
    "\uf0fc": "✓",
    "\uf0fd": "☒",
    "\uf0fe": "☑",
}


def mark(text: str, sign: str) -> str:
    """Marks a text as `RAISED`, `LOWERED` or `STRUCK`. Spaces at its ends stay outside."""
    core = text.strip()
    if not core or (sign == RAISED and core in PLAIN_WHEN_RAISED):
        return text
    return text.replace(core, f"{sign}{core}{STRUCK if sign == STRUCK else MARK_END}", 1)


def note(text: str) -> str:
    """Words that are not the document's own running text, such as a comment or a header."""
    return f"{NOTE}{' '.join(text.split())}{NOTE_END}"


def spell_out(text: str) -> str:
    if not text.isascii():
        for sign in (RAISED, LOWERED):  # One mark may have been stored in several pieces.
            if sign in text:
                pieces = f"(?:{sign}[^{MARK_END}]*{MARK_END}){{2,}}"
                text = re.sub(pieces, lambda each: each[0].replace(MARK_END + each[0][0], ""), text)
        text = text.replace(STRUCK * 2, "").replace(f" {NOTE_END}", NOTE_END)
        for sign, spelling in (SIGNS | SYMBOLS).items():
            text = text.replace(sign, spelling)
    return text
