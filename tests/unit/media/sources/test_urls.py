"""A signed URL is requested byte for byte."""

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from tests.unit.media.inputs import encode, scene

SIGNED = [
    "/a%26b%281%29.png?who=me%40home%2F2026",
    "/%7euser/%2e%2E/a%2fb%3D%41?sig=a%2Bb+c%3d%3D&empty&list[]=1|2",
    "/a//b/../c/./(1)'!*;v=1?100%&x=%zz",
]


@pytest.fixture
async def requested(service):
    """Fetches a target, perhaps through a redirect, and says what the server was asked for."""
    seen, prepare = [], service(fetch={"allow": ["127.0.0.1"]})

    async def answer(request):
        seen.append(request.raw_path)
        if request.path == "/old/moved":
            return web.Response(status=302, headers={"Location": server.location})
        return web.Response(body=encode(scene()))

    async def fetch(target, location=None):
        server.location = location and location.replace("ORIGIN", origin)
        await prepare(origin + target)
        return seen[-1]

    async with RawTestServer(answer, host="127.0.0.1") as server:
        origin = f"http://127.0.0.1:{server.port}"
        yield fetch


@pytest.mark.parametrize("target", SIGNED)
async def test_the_target_is_sent_as_written_even_after_a_redirect(requested, target):
    assert await requested(f"{target}#fragment") == target
    assert await requested("/old/moved", f"ORIGIN{target}") == target


async def test_a_relative_redirect_keeps_its_escapes(requested):
    assert await requested("/old/moved?1", SIGNED[0]) == SIGNED[0]
    assert await requested("/old/moved?2", "../new/%28a%29?b=%2F") == "/new/%28a%29?b=%2F"


async def test_only_what_cannot_be_sent_is_escaped(requested):
    assert await requested("/my café%281%29.png?q=a b") == "/my%20caf%C3%A9%281%29.png?q=a%20b"
    assert await requested("?a=%40") == "/?a=%40"
