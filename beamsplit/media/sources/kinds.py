"""Reads a client's string as inline data, a URL or a file that the operator has shared."""

import binascii
import io
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO
from urllib.parse import unquote, unquote_to_bytes

import pybase64
from blake3 import blake3

from beamsplit.errors import InvalidRequest, TooLarge, quote

SCHEME = re.compile(r"\s*(?:url://)?(?:([a-z][a-z0-9+.-]{1,15}):)?", re.IGNORECASE)
# The base64 of a JPEG starts with a slash, as does that of a text with UTF-16's byte order mark.
SLASHED_BASE64 = re.compile("/9j/|//[4-7]|/v8A")
MAX_URL_LENGTH = 16_384
MAX_PATH_LENGTH = 4096
# Undoing percent escapes makes a Python object for each one.
MAX_ESCAPED_LENGTH = 4_000_000
URL_SAFE_LETTERS = bytes.maketrans(b"-_", b"+/")
HASHED_AT_ONCE = 256 * 1024


@dataclass(frozen=True, slots=True)
class Inline:
    key: str
    """Two sources have the same key only if they have the same bytes."""
    text: str
    start: int
    is_base64: bool = True

    def open(self, max_bytes: int) -> IO[bytes]:
        payload = self.text[self.start :]
        try:
            data = _decode_base64(payload) if self.is_base64 else _decode_escapes(payload)
        except ValueError:
            raise InvalidRequest(
                f"{quote(self.text, 40)} is not valid base64, a data URL or an http(s) URL"
            ) from None
        _check_bytes(len(data), max_bytes)
        return io.BytesIO(data)


@dataclass(frozen=True, slots=True)
class LocalFile:
    key: str
    path: Path

    def open(self, max_bytes: int) -> IO[bytes]:
        try:
            _check_bytes(self.path.stat().st_size, max_bytes)
            # The path was resolved when it was checked, so refuse a link that has appeared since.
            return os.fdopen(os.open(self.path, os.O_RDONLY | os.O_NOFOLLOW), "rb")
        except OSError as error:
            raise InvalidRequest(f"the file cannot be read: {error.strerror}") from None


@dataclass(frozen=True, slots=True)
class Remote:
    key: str
    url: str


Source = Inline | LocalFile | Remote


def identify(text: str, folders: Sequence[Path]) -> Source:
    """Tells what kind of source the text is. It blocks while it hashes data or finds a file."""
    match = SCHEME.match(text)
    assert match  # Every part of the pattern is optional.
    scheme, end = (match[1] or "").lower(), match.end()
    if scheme in ("http", "https"):
        if len(text) > MAX_URL_LENGTH:
            raise TooLarge(f"the URL has {len(text):,} characters; the limit is {MAX_URL_LENGTH:,}")
        url = text[match.start(1) :].strip()
        return Remote(_hash(url), url)
    if scheme == "data":
        comma = text.find(",", end, end + 1024)
        if comma < 0:
            raise InvalidRequest(f"the data URL {quote(text, 40)} has no comma before its data")
        return Inline(_hash(text), text, comma + 1, "base64" in text[end:comma].lower())
    if scheme == "file":
        path = re.sub(r"^//(localhost(?=/))?", "", text[end : end + MAX_PATH_LENGTH])
        return _find_local_file(unquote(path), folders)
    if scheme:
        raise InvalidRequest(f"the scheme {quote(scheme)} is not one of data, http, https or file")
    if len(text) < MAX_PATH_LENGTH and _looks_like_path(text[end:]):
        return _find_local_file(text[end:], folders)
    return Inline(_hash(text), text, end)


def _looks_like_path(text: str) -> bool:
    # Base64 has no dots.
    return "." in text or (text.startswith("/") and not SLASHED_BASE64.match(text))


def _find_local_file(name: str, folders: Sequence[Path]) -> LocalFile:
    if not folders:
        raise InvalidRequest(
            f"{quote(name)} looks like a path, and this server reads no files; "
            "send a data URL, or ask the operator to set media.allowed_folders"
        )
    roots = [folder.expanduser().resolve() for folder in folders]
    for root in roots:
        try:
            path = (root / name).resolve(strict=True)
            if any(map(path.is_relative_to, roots)) and path.is_file():
                stat = path.stat()
                return LocalFile(f"{path}:{stat.st_ino}:{stat.st_size}:{stat.st_ctime_ns}", path)
        except (OSError, ValueError, RuntimeError):
            continue
    # Every failure gets the same message, so that it does not reveal which files exist.
    raise InvalidRequest(f"{quote(name)} is not a file inside media.allowed_folders")


def _hash(text: str) -> str:
    digest = blake3()  # Hashing is most of a cache hit's cost, and SHA-256 takes twice as long.
    for start in range(0, len(text), HASHED_AT_ONCE):  # In pieces that stay in the CPU's cache.
        digest.update(text[start : start + HASHED_AT_ONCE].encode(errors="surrogatepass"))
    return digest.hexdigest()


def _decode_base64(text: str) -> bytes:
    try:
        return pybase64.b64decode(text, validate=True)
    except binascii.Error:
        letters = text.encode()
        for letter in b"+/=\r\n":
            for escape in (b"%%%02X", b"%%%02x"):
                letters = letters.replace(escape % letter, bytes([letter]))
        letters = letters.translate(URL_SAFE_LETTERS, b" \t\r\n").rstrip(b"=")
        return pybase64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)


def _decode_escapes(text: str) -> bytes:
    if len(text) > MAX_ESCAPED_LENGTH:
        raise TooLarge(
            f"it has {len(text):,} characters; without base64 the limit is {MAX_ESCAPED_LENGTH:,}"
        )
    return unquote_to_bytes(text)


def _check_bytes(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise TooLarge(f"it has {size:,} bytes; the limit is {max_bytes:,}")
