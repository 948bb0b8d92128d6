"""Puts what a conversation's files hold in their places: text, and an image of each page."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from beamsplit.conversation import Conversation
from beamsplit.errors import Unsuitable
from beamsplit.generation import Document, MediaPart

Part = str | MediaPart
UNREAD_NOTE = "[This page is a picture, which you cannot see.]"
TEXT_NAME = re.compile(r"\.(txt|md|markdown|csv|tsv|json)($|[?#])", re.IGNORECASE)


def documents_in(conversation: Conversation) -> list[MediaPart]:
    return [part for part in conversation.media_parts if part.kind == "document"]


def may_be_pdf(part: MediaPart) -> bool:
    """A guess from its label and its name, so that `auto` can pick a model before it is read."""
    start = str(part.source)[:2048]
    is_text = start.startswith("data:text/") or TEXT_NAME.search(part.name or start)
    return part.kind == "document" and not is_text


def framed(contents: Iterable[Part], name: str | None) -> list[Part]:
    """A file's texts and images between lines that name it. Each text ends its line."""
    opening = f"[File: {name}]" if name else "[File]"
    pieces = [opening, *contents, f"[End of {name or 'file'}]"]
    parts: list[Part] = []
    # A template may put a gap between text parts, so each run of text is made one part.
    for is_text, group in groupby(pieces, lambda piece: isinstance(piece, str)):
        run = list(group)
        parts += ["".join(str(text).removesuffix("\n") + "\n" for text in run)] if is_text else run
    return parts


def with_contents(
    conversation: Conversation, documents: Sequence[Document], as_images: bool
) -> Conversation:
    """`documents` holds what each of `documents_in(conversation)` was found to be."""
    remaining = iter(documents)

    def contents(part: Part) -> list[Part]:
        if isinstance(part, str) or part.kind != "document":
            return [part]
        return framed(_pieces(part, next(remaining), as_images), part.name)

    messages = [
        replace(message, parts=tuple(new for part in message.parts for new in contents(part)))
        for message in conversation.messages
    ]
    return replace(conversation, messages=tuple(messages))


def count_unread(parts: Sequence[MediaPart], documents: Sequence[Document], model: str) -> int:
    """A model that takes no images can do without a cover or a chart, but not half of a file."""
    unread = 0
    for part, document in zip(parts, documents, strict=True):
        # Blank pages count only in a file that has no others.
        shown = [page for page in document.pages if page.text or page.is_scan] or document.pages
        scans = [page.number for page in shown if page.is_scan or not page.text]
        if scans and 2 * len(scans) >= len(shown):
            raise Unsuitable(
                f"{part.param}: the PDF is a scan, with no text on {len(scans)} of its "
                f"{len(document.pages)} page(s), from page {scans[0]}. Model {model!r} takes no "
                "images; ask a vision model.",
                part.param,
            )
        unread += len(scans)
    return unread


def _pieces(part: MediaPart, document: Document, as_images: bool) -> Iterator[Part]:
    if document.text:
        yield document.text
    for page in document.pages:
        yield f"[Page {page.number}]"
        if as_images:
            yield replace(part, kind="image", page=replace(page, text=""))
        elif page.is_scan:
            yield UNREAD_NOTE
        if page.text:
            yield page.text
