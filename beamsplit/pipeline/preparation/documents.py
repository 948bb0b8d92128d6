"""Puts what a conversation's files hold in their places: text, pages and pictures."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Literal

from beamsplit.conversation import Conversation
from beamsplit.errors import Unsuitable
from beamsplit.generation import Document, MediaPart, Page
from beamsplit.media.documents.notation import PICTURE

Part = str | MediaPart
Show = Literal["all", "scans", "none"]
"""Which of a file's pages and pictures go to the model as images."""
UNREAD = "unread_pages"
UNSEEN_NOTE = "[A picture is here, which you cannot see.]"
UNREAD_NOTE = "[This page is a picture, which you cannot see.]"
TEXT_NAME = re.compile(r"\.(txt|md|markdown|csv|tsv|json)($|[?#])", re.IGNORECASE)


def list_documents(conversation: Conversation) -> list[MediaPart]:
    return [part for part in conversation.media_parts if part.kind == "document"]


def may_have_pictures(part: MediaPart) -> bool:
    """Guesses from a file's label and name whether it has pictures.

    `auto` needs this to order the models before the file is read."""
    start = str(part.source)[:2048]
    is_text = start.startswith("data:text/") or TEXT_NAME.search(part.name or start)
    return part.kind == "document" and not is_text


def frame_document(contents: Iterable[Part], name: str | None) -> list[Part]:
    """Puts a file's texts and images between lines that name it. Each text ends its line."""
    opening = f"[File: {name}]" if name else "[File]"
    pieces = [opening, *contents, f"[End of {name or 'file'}]"]
    parts: list[Part] = []
    # A template may put a gap between text parts, so each run of text is made one part.
    for is_text, group in groupby(pieces, lambda piece: isinstance(piece, str)):
        run = list(group)
        parts += ["".join(str(text).removesuffix("\n") + "\n" for text in run)] if is_text else run
    return parts


def insert_contents(
    conversation: Conversation, documents: Sequence[Document], show: Show
) -> Conversation:
    """Replaces each file with its contents.

    `documents` has the contents of each part in `list_documents(conversation)`."""
    remaining = iter(documents)

    def contents(part: Part) -> list[Part]:
        if isinstance(part, str) or part.kind != "document":
            return [part]
        return frame_document(_list_pieces(part, next(remaining), show), part.name)

    messages = [
        replace(message, parts=tuple(new for part in message.parts for new in contents(part)))
        for message in conversation.messages
    ]
    return replace(conversation, messages=tuple(messages))


def find_unread(document: Document) -> list[int]:
    """Finds the pages, or the pictures, whose content a model that takes no images would miss."""
    texts = [document.text, *(page.text for page in document.pages)]
    if not any(text.replace(PICTURE, "").strip() for text in texts):
        return [page.number for page in document.images]
    return [page.number for page in document.images if page.is_scan]


def refuse_unread(conversation: Conversation, documents: Sequence[Document], model: str) -> None:
    """Refuses a file that the model can read only in part.

    An answer from the rest may be wrong, since the unread page could amend it."""
    files = zip(list_documents(conversation), documents, strict=True)
    # A user's own file comes first, since the refusal of a tool's result is not final.
    for part, document in sorted(files, key=lambda file: is_result(file[0].param, conversation)):
        if unread := find_unread(document):
            things = "page(s)" if document.pages else "picture(s)"
            what = "is a scan" if len(unread) == len(document.images) else "is partly a scan"
            raise Unsuitable(
                f"{part.param}: the file {what}, with no readable text on {len(unread)} of its "
                f"{len(document.images)} {things}, from number {unread[0]}. Model {model!r} takes "
                "no images; ask a vision model, or set allow_unread_pages to true to go without.",
                part.param,
                UNREAD,
            )


def is_result(param: str | None, conversation: Conversation) -> bool:
    """Whether the part at `param` is in a tool's result."""
    parts = (part for m in conversation.messages if m.role == "tool" for part in m.parts)
    return any(isinstance(part, MediaPart) and part.param == param for part in parts)


def _list_pieces(part: MediaPart, document: Document, show: Show) -> Iterator[Part]:
    def is_shown(page: Page) -> bool:
        return show == "all" or (show == "scans" and page.is_scan)

    # A note stays on the line of its picture, which may be a row of a table.
    text, *after = document.text.split(PICTURE, len(document.pictures))
    for page, following in zip(document.pictures, after, strict=True):
        if is_shown(page):
            yield from filter(None, [text.rstrip(), replace(part, kind="image", page=page)])
            text = following.lstrip(" ")
        else:
            text += UNSEEN_NOTE + following
    if text:
        yield text
    for page in document.pages:
        yield f"[Page {page.number}]"
        if is_shown(page):
            yield replace(part, kind="image", page=replace(page, text=""))
        elif page.is_scan:
            yield UNREAD_NOTE
        elif page.text.endswith(PICTURE):
            yield UNSEEN_NOTE
        if text := page.text.removesuffix(PICTURE):
            yield text
