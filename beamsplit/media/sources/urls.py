"""Keeps a URL's path and query as they were written, because a signature may cover them."""

import string
from urllib.parse import quote, urlsplit

from yarl import URL


def parse_verbatim(text: str) -> URL:
    """Escapes only what cannot be sent: spaces, control characters and letters outside ASCII."""
    # The host is normalised as usual, so that the guard checks the name that is dialled.
    parsed, written = URL(text), urlsplit(text)
    return URL.build(
        scheme=parsed.scheme,
        authority=parsed.raw_authority,
        path=_escape(written.path),
        query_string=_escape(written.query),
        encoded=True,
    )


def _escape(text: str) -> str:
    return quote(text, safe=string.punctuation, errors="surrogateescape")
