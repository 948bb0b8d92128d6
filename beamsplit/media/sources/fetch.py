"""Downloads what a client's URL names, within limits on address, time, size and redirects."""

import asyncio
import re
import time
from functools import cached_property
from tempfile import SpooledTemporaryFile
from typing import IO
from urllib.parse import urljoin

import aiohttp
from blake3 import blake3
from yarl import URL

from beamsplit.errors import InvalidRequest, TooLarge, quote
from beamsplit.media.sources.addresses import Guard
from beamsplit.media.sources.kinds import Remote, Source
from beamsplit.media.sources.urls import parse_verbatim
from beamsplit.settings import MIB, MediaSettings

HEADERS = {
    "User-Agent": "Beamsplit (media fetcher)",
    "Accept": "image/*, video/*, application/pdf, */*;q=0.5",
}
REDIRECTS = (301, 302, 303, 307, 308)
IN_MEMORY_BYTES = 8 * MIB
MAX_AGE = re.compile(r'\bmax-age="?([0-9]{1,12})')


class Download(SpooledTemporaryFile[bytes]):
    charset: str | None = None
    """As the reply's Content-Type names it."""
    digest = ""
    expires = 0.0
    """Until when it may be used again without asking the server, by `time.monotonic`."""


class Fetcher:
    def __init__(self, settings: MediaSettings) -> None:
        self._settings, self._url_cache_s = settings.fetch, settings.url_cache_s

    def deadline(self) -> float:
        """Returns the time by which downloads that start now must end, by the event loop's
        clock."""
        return asyncio.get_running_loop().time() + self._settings.timeout_s

    async def open(self, source: Source, max_bytes: int, deadline: float) -> IO[bytes]:
        """Opens any source as a file, which the caller closes. A URL gives a `Download`."""
        if not isinstance(source, Remote):
            return await asyncio.to_thread(source.open, max_bytes)
        if not self._settings.enabled:
            raise InvalidRequest("this server does not fetch URLs; send a data URL instead")
        try:
            async with asyncio.timeout_at(deadline):
                return await self._follow(parse_verbatim(source.url), max_bytes)
        except TimeoutError:
            problem = f"it did not arrive within the limit of {self._settings.timeout_s:g} s"
        except ValueError:
            problem = "it is not a valid URL"
        except aiohttp.ClientConnectorDNSError:
            problem = "its host was not found"
        except aiohttp.ClientSSLError:
            problem = "its TLS handshake or certificate is not valid"
        except aiohttp.ClientConnectorError:
            problem = "its host could not be reached"
        except aiohttp.ClientError:
            problem = "the reply was cut short or is not valid HTTP"
        raise InvalidRequest(f"could not fetch {quote(source.url)}: {problem}")

    async def close(self) -> None:
        if "_session" in vars(self):
            await self._session.close()

    # These two need a running loop, so they are made on first use.
    @cached_property
    def _guard(self) -> Guard:
        return Guard(self._settings.allow)

    @cached_property
    def _session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # With a limit, one stalling host could hold every connection.
            connector=aiohttp.TCPConnector(resolver=self._guard, limit=0),
            cookie_jar=aiohttp.DummyCookieJar(),  # Clients must not share cookies.
            headers=HEADERS,
            timeout=aiohttp.ClientTimeout(),
        )

    async def _follow(self, url: URL, max_bytes: int) -> Download:
        fresh_s = self._url_cache_s
        for _ in range(self._settings.max_redirects + 1):
            if url.scheme not in ("http", "https") or not url.raw_host:
                raise InvalidRequest(f"{quote(str(url))} is not an http or https URL")
            self._guard.check_literal(url.raw_host)
            async with self._session.get(url, allow_redirects=False) as response:
                # A link to the latest version often redirects to one that never changes.
                fresh_s = min(fresh_s, _read_freshness(response))
                if response.status == 200:
                    download = await _download(response, max_bytes)
                    download.expires = time.monotonic() + fresh_s
                    return download
                if response.status not in REDIRECTS or "Location" not in response.headers:
                    raise InvalidRequest(f"{quote(str(url))} answered HTTP {response.status}")
                url = parse_verbatim(urljoin(str(url), response.headers["Location"]))
        raise InvalidRequest(
            f"the URL redirects more than the limit of {self._settings.max_redirects} times"
        )


def _read_freshness(response: aiohttp.ClientResponse) -> float:
    control = ",".join(response.headers.getall("Cache-Control", ())).lower()
    if "no-store" in control or "no-cache" in control or not (stated := MAX_AGE.search(control)):
        return 0
    age = re.fullmatch("[0-9]{1,12}", response.headers.get("Age", ""))
    return max(0, int(stated[1]) - (int(age[0]) if age else 0))


async def _download(response: aiohttp.ClientResponse, max_bytes: int) -> Download:
    too_large = TooLarge(f"the download is larger than the limit of {max_bytes:,} bytes")
    if (response.content_length or 0) > max_bytes:
        raise too_large
    file = Download(IN_MEMORY_BYTES)
    file.charset, digest = response.charset, blake3()
    try:
        async for chunk in response.content.iter_chunked(MIB):  # Already decompressed.
            size = file.tell() + len(chunk)
            if size > max_bytes:
                raise too_large
            digest.update(chunk)
            if size > IN_MEMORY_BYTES:
                await asyncio.to_thread(file.write, chunk)
            else:
                file.write(chunk)
    except BaseException:
        file.close()
        raise
    file.digest = digest.hexdigest()
    file.seek(0)
    return file
