"""Fetching. Every name resolves through a stub, and every request goes to this test's server."""

import asyncio
import gzip
import socket
import time
from ipaddress import ip_address

import pytest
from aiohttp import ThreadedResolver, web
from aiohttp.test_utils import RawTestServer
from pydantic import ValidationError

from beamsplit.errors import InvalidRequest, TooLarge
from beamsplit.media.sources.addresses import is_public
from beamsplit.settings import MIB, FetchSettings
from tests.unit.media.inputs import PARAM, data_url, difference, encode, movie, numbered, scene


@pytest.fixture(autouse=True)
def resolved(monkeypatch):
    """Resolves every name to loopback, and records the names."""
    asked = []

    async def resolve(_, host, port=0, family=socket.AF_INET):
        asked.append(host)
        if host == "unknown.test":
            raise OSError("no such host")
        address = {"host": "127.0.0.1", "port": port, "family": socket.AF_INET}
        return [{"hostname": host, "proto": 0, "flags": 0, **address}]

    monkeypatch.setattr(ThreadedResolver, "resolve", resolve)
    return asked


class Site:
    def __init__(self):
        self.body = encode(scene())
        self.requests, self.headers = [], {}
        self.server = RawTestServer(self.answer, host="127.0.0.1")

    def url(self, path="/photo", host="images.test"):
        return f"http://{host}:{self.server.port}{path}"

    async def answer(self, request):
        self.requests.append(request)
        match request.path:
            case "/photo" if "Beamsplit" in request.headers.get("User-Agent", ""):
                return web.Response(
                    body=self.body, headers={"Set-Cookie": "who=first"} | self.headers
                )
            case "/page":
                return web.Response(text="<html>Sign in</html>", content_type="image/png")
            case "/redirect":
                return web.Response(status=302, headers={"Location": request.query.get("to", "")})
            case "/loop":
                return web.Response(status=307, headers={"Location": "/loop"})
            case "/gzip":
                zeros = gzip.compress(bytes(20 * MIB), 1)
                return web.Response(body=zeros, headers={"Content-Encoding": "gzip"})
            case "/drip":
                response = web.StreamResponse()
                await response.prepare(request)
                while True:
                    await response.write(b"x")
                    await asyncio.sleep(0.02)
        return web.Response(status=404)


@pytest.fixture
async def site():
    site = Site()
    async with site.server:
        yield site


@pytest.fixture
def fetching(service):
    def make(fetch=None, **settings):
        allow = {"allow": ["Images.test", "unknown.test"]}
        return service(fetch=allow | (fetch or {}), **settings)

    return make


@pytest.fixture
def dialled(monkeypatch):
    """Records each attempt to connect, and lets none through."""
    attempts = []

    def connect(_, address):
        attempts.append(address)
        raise ConnectionRefusedError

    monkeypatch.setattr(socket.socket, "connect", connect)
    return attempts


@pytest.mark.parametrize("prefix", ["", "url://"])
async def test_a_host_that_wants_a_user_agent_is_fetched(fetching, site, prefix):
    assert difference((await fetching()(prefix + site.url())).pixels, scene()) == 0


async def test_connections_are_pooled_and_cookies_are_not(fetching, site):
    prepare = fetching()
    await prepare(site.url("/photo?1"))
    await prepare(site.url("/redirect?to=/photo"))
    assert len(site.requests) == 3
    assert len({request.protocol for request in site.requests}) == 1
    assert not any(request.cookies for request in site.requests)


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("/missing", "answered HTTP 404"),
        ("/page", "not a readable image.*<html>"),
        ("/loop", "more than the limit of 5 times"),
        ("/redirect?to=file:///photo", "not an http or https URL"),
        ("/redirect?to=http://[", "not a valid URL"),
    ],
)
async def test_a_url_that_gives_no_image_names_its_part(fetching, site, path, message):
    with pytest.raises(InvalidRequest, match=message) as caught:
        await fetching()(site.url(path))
    assert caught.value.param == PARAM


async def test_a_body_that_never_ends_meets_the_deadline(fetching, site):
    with pytest.raises(InvalidRequest, match=r"within the limit of 0\.2 s"):
        await fetching({"timeout_s": 0.2})(site.url("/drip"))


async def test_an_unknown_host_is_a_4xx(fetching, site):
    with pytest.raises(InvalidRequest, match="host was not found"):
        await fetching()(site.url(host="unknown.test"))


@pytest.mark.parametrize(("path", "limit"), [("/photo", 100), ("/gzip", 10 * MIB)])
async def test_bytes_are_capped_after_decompression(fetching, site, path, limit):
    with pytest.raises(TooLarge, match=f"limit of {limit:,} bytes"):
        await fetching(max_image_bytes=limit)(site.url(path))


@pytest.mark.parametrize("padding", [0, 9 * MIB], ids=["in memory", "on disk"])
async def test_a_clip_is_fetched(fetching, site, padding):
    site.body = movie(map(numbered, range(20))) + bytes(padding)
    assert len((await fetching()(site.url(), kind="video")).pixels) == 4


async def test_a_list_of_frames_fetches_only_those_sampled(fetching, site):
    frames = tuple(site.url(f"/photo?n={index}") for index in range(10))
    await fetching()(frames, kind="video", max_frames=4)
    assert sorted(request.query["n"] for request in site.requests) == ["0", "3", "6", "9"]


@pytest.mark.parametrize(
    "host",
    [
        *("images.test", "localhost", "127.0.0.1", "127.1", "2130706433", "0x7f.0.0.1"),
        *("127.0.0.1.", "[::ffff:127.0.0.1]", "public.test@127.0.0.1", "\uff11\uff12\uff17.0.0.1"),
    ],
)
async def test_by_default_no_connection_is_opened_to_loopback(service, site, dialled, host):
    with pytest.raises(InvalidRequest, match=r"not a public address.*media\.fetch\.allow"):
        await service()(site.url(host=host))
    assert dialled == []


async def test_the_address_that_was_checked_is_the_one_dialled(service, site, dialled, resolved):
    with pytest.raises(InvalidRequest, match="could not be reached"):
        await service(fetch={"allow": ["127.0.0.0/8"]})(site.url())
    assert resolved == ["images.test"]
    assert dialled == [("127.0.0.1", site.server.port)]


@pytest.mark.parametrize("host", ["internal.test", "127.0.0.1"])
async def test_every_redirect_is_checked(fetching, site, host):
    with pytest.raises(InvalidRequest, match=f"'{host}' is not a public address"):
        await fetching()(site.url(f"/redirect?to={site.url(host=host)}"))
    assert [request.path for request in site.requests] == ["/redirect"]


async def test_an_allowed_address_may_be_written_as_one(fetching, site):
    assert (await fetching({"allow": ["127.0.0.1"]})(site.url(host="127.0.0.1"))).tokens == 6


async def test_fetching_can_be_turned_off(fetching, site, dialled):
    prepare = fetching({"enabled": False})
    with pytest.raises(InvalidRequest, match="does not fetch URLs"):
        await prepare(site.url())
    assert dialled == []
    assert (await prepare(data_url(scene()))).tokens == 6


def test_only_global_unicast_addresses_are_public():
    private = """0.0.0.0 10.1.2.3 100.64.0.1 127.0.0.1 169.254.1.1 172.16.0.1 192.0.0.100
        192.168.1.1 224.0.1.1 255.255.255.255 :: ::1 ::10.1.2.3 ::ffff:10.1.2.3 64:ff9b::10.1.2.3
        2002:a01:203:: 2001::1 fd00::1 fe80::1 fec0::1 ff0e::1"""
    public = "11.1.2.3 ::ffff:11.1.2.3 64:ff9b::11.1.2.3 2a00::1"
    assert [text for text in private.split() if is_public(ip_address(text))] == []
    assert all(is_public(ip_address(text)) for text in public.split())


def test_a_url_in_the_allow_list_is_a_config_error():
    with pytest.raises(ValidationError, match="neither a host name nor a network"):
        FetchSettings(allow=["https://images.test/"])


@pytest.mark.parametrize(
    ("path", "headers"),
    [
        ("/photo", {}),
        ("/photo", {"Cache-Control": "no-cache, max-age=60"}),
        ("/photo", {"Cache-Control": "max-age=60", "Age": "60"}),
        ("/redirect?to=/photo", {"Cache-Control": "max-age=60"}),
    ],
)
async def test_a_url_that_may_change_is_fetched_again_but_decoded_only_if_it_has(
    fetching, site, path, headers
):
    prepare, site.headers = fetching(), headers
    first, same = await prepare(site.url(path)), await prepare(site.url(path))
    assert (first.cached, same.cached, same.digest) == (False, True, first.digest)
    frames = (site.url(path),) * 2
    clip = await prepare(frames, kind="video")
    site.body = encode(scene(112, 112))
    assert (await prepare(site.url(path))).digest != first.digest
    assert (await prepare(frames, kind="video")).digest != clip.digest


async def test_a_url_is_trusted_only_for_a_while(fetching, site, monkeypatch):
    skipped = []
    monkeypatch.setattr("beamsplit.media.cache.monotonic", lambda: time.monotonic() + sum(skipped))
    prepare, site.headers = fetching(url_cache_s=60), {"Cache-Control": "public, max-age=3600"}
    first = await prepare(site.url())
    site.body = encode(scene(112, 112))
    assert (await prepare(site.url())).digest == first.digest
    assert len(site.requests) == 1
    skipped.append(61)
    assert (await prepare(site.url())).digest != first.digest
