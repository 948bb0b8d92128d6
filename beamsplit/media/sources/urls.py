"""Keeps a URL's path and query as they were written, because a signature may cover them."""

import string
from urllib.parse import quote, urljoin, urlsplit

from yarl import URL


def verbatim(text: str) -> URL:
    """Escapes only what cannot be sent: spaces, control characters and letters outside ASCII."""
    # The host is normalised as usual, so that the guard checks the name that is dialled.
    parsed, written = URL(text), urlsplit(text)
    return URL.build(
        scheme=parsed.scheme,
        authority=parsed.raw_authority,
        path=_escaped(written.path),
        query_string=_escaped(written.query),
        encoded=True,
    )


def redirected(url: URL, location: str) -> URL:
    return verbatim(urljoin(str(url), location))


def _escaped(text: str) -> str:
    return quote(text, safe=string.punctuation, errors="surrogateescape")
