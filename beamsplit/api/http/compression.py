"""Decodes a body that has a `Content-Encoding`, a step at a time."""

import gzip
import io
import re
import zlib

import zstandard

from beamsplit.errors import InvalidRequest, quote
from beamsplit.settings import MIB

STEP_BYTES = 4 * MIB
PLAIN_JSON = re.compile(rb"\s{0,64}[{\[]")


def is_compressed(body: bytes, encoding: str) -> bool:
    """Whether the body is really compressed, which its header alone does not show.

    Some clients name a charset in the header, and some proxies decode a body but keep it."""
    return encoding not in ("", "identity") and bool(body) and not PLAIN_JSON.match(body)


class Decompressor:
    def __init__(self, body: bytes, encoding: str) -> None:
        self._encoding = encoding
        self._source = _Metered(body)
        self._reader: gzip.GzipFile | zstandard.ZstdDecompressionReader
        if encoding in ("gzip", "x-gzip"):
            self._reader = gzip.GzipFile(fileobj=self._source)
        elif encoding == "zstd":
            decompressor = zstandard.ZstdDecompressor()
            self._reader = decompressor.stream_reader(self._source, read_across_frames=True)
        else:
            raise InvalidRequest(
                f"The Content-Encoding {quote(encoding)} is not supported; use gzip or zstd."
            )

    def step(self) -> bytes:
        """Returns the next decoded bytes, which are empty at the end. This blocks."""
        self._source.stop = self._source.tell() + STEP_BYTES + MIB
        try:
            return self._reader.read(STEP_BYTES)
        except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
            raise InvalidRequest(f"The body is not valid {self._encoding}: {error}.") from None


class _Metered(io.BytesIO):
    """Limits how much compressed input one step reads.

    Both formats allow any amount of padding, which one step would read to its end."""

    stop = 0

    def read(self, size: int | None = -1, /) -> bytes:
        if self.tell() > self.stop:
            raise OSError("it is much larger than what it decodes to")
        return super().read(size)
