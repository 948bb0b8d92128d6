"""Downloads what a client's URL names, within limits on address, time, size and redirects."""

import asyncio
from functools import cached_property
from tempfile import SpooledTemporaryFile

import aiohttp
from aiohttp.abc import AbstractResolver
from yarl import URL

from beamsplit.errors import InvalidRequest, TooLarge, quoted
from beamsplit.media.sources.addresses import Guard
from beamsplit.media.sources.urls import redirected, verbatim
from beamsplit.settings import MIB, FetchSettings

HEADERS = {
    "User-Agent": "Beamsplit (media fetcher)",
    "Accept": "image/*, video/*, application/pdf, */*;q=0.5",
}
REDIRECTS = (301, 302, 303, 307, 308)
IN_MEMORY_BYTES = 8 * MIB


class Download(SpooledTemporaryFile[bytes]):
    charset: str | None = None
    """As the reply's Content-Type names it."""


class Fetcher:
    def __init__(self, settings: FetchSettings, resolver: AbstractResolver | None = None) -> None:
        self._settings = settings
        self._resolver = resolver

    def deadline(self) -> float:
        """When downloads that start now must be done, by the event loop's clock."""
        return asyncio.get_running_loop().time() + self._settings.timeout_s

    async def fetch(self, url: str, max_bytes: int, deadline: float) -> Download:
        """The body, as a temporary file that the caller closes."""
        if not self._settings.enabled:
            raise InvalidRequest("this server does not fetch URLs; send a data URL instead")
        try:
            async with asyncio.timeout_at(deadline):
                return await self._follow(verbatim(url), max_bytes)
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
        raise InvalidRequest(f"could not fetch {quoted(url)}: {problem}")

    async def close(self) -> None:
        if "_session" in vars(self):
            await self._session.close()
            await self._guard.close()

    # These two need a running loop, so they are made on first use.
    @cached_property
    def _guard(self) -> Guard:
        return Guard(self._settings.allow, self._resolver or aiohttp.ThreadedResolver())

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
        for _ in range(self._settings.max_redirects + 1):
            if url.scheme not in ("http", "https") or not url.raw_host:
                raise InvalidRequest(f"{quoted(str(url))} is not an http or https URL")
            self._guard.check_literal(url.raw_host)
            async with self._session.get(url, allow_redirects=False) as response:
                if response.status == 200:
                    return await _download(response, max_bytes)
                if response.status not in REDIRECTS or "Location" not in response.headers:
                    raise InvalidRequest(f"{quoted(str(url))} answered HTTP {response.status}")
                url = redirected(url, response.headers["Location"])
        raise InvalidRequest(
            f"the URL redirects more than the limit of {self._settings.max_redirects} times"
        )


async def _download(response: aiohttp.ClientResponse, max_bytes: int) -> Download:
    too_large = TooLarge(f"the download is larger than the limit of {max_bytes:,} bytes")
    if (response.content_length or 0) > max_bytes:
        raise too_large
    file = Download(IN_MEMORY_BYTES)
    file.charset = response.charset
    try:
        async for chunk in response.content.iter_chunked(MIB):  # Already decompressed.
            size = file.tell() + len(chunk)
            if size > max_bytes:
                raise too_large
            if size > IN_MEMORY_BYTES:
                await asyncio.to_thread(file.write, chunk)
            else:
                file.write(chunk)
    except BaseException:
        file.close()
        raise
    file.seek(0)
    return file
