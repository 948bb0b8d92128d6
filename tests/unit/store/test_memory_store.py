"""Stored responses in memory, and the format that later releases must go on reading."""

import asyncio
import hashlib
import json

import pytest

from beamsplit.errors import ConfigError, Unavailable
from beamsplit.settings import StoreSettings, parse_settings
from beamsplit.store import memory
from beamsplit.store.memory import MemoryBackend
from beamsplit.store.responses import ResponseStore
from tests.scripted import scripted_model
from tests.suites.store import StoreContract, respond, storing


class TestInMemory(StoreContract):
    @pytest.fixture(scope="class")
    @classmethod
    def url(cls):
        return None


@pytest.mark.parametrize("limit", ["ttl_s", "max_bytes"])
def test_a_limit_of_zero_keeps_nothing(limit):
    with storing(**{limit: 0}) as server:
        response = respond(server, store=True).json
        assert response["store"] is False
        assert (
            "Nothing is stored" in server.send(f"/v1/responses/{response['id']}").error["message"]
        )


async def test_the_record_that_was_used_longest_ago_makes_room():
    backend, record = MemoryBackend(), {"f": b"12345"}
    for key in "ab":
        await backend.put(key, record, 60, 10)
    await backend.get("a", "f")
    await backend.put("c", record, 60, 10)
    assert await backend.get("abc", "f") == [record, {}, record]
    await backend.put("d", record, 60, 15)
    assert await backend.get("acd", "f") == [record] * 3
    await backend.put("e", {"f": b"1"}, 60, 4)
    assert await backend.get("acde", "f") == [{}, {}, {}, {"f": b"1"}]


async def test_an_expired_record_leaves_memory_though_nothing_else_is_written(monkeypatch):
    freed = asyncio.Event()

    class Watched(dict):
        def __del__(self):
            freed.set()

    monkeypatch.setattr(memory, "SWEEP_S", 0.01)
    backend = MemoryBackend()
    await backend.put("a", Watched(f=b"1"), 0.03, 10)
    await asyncio.wait_for(freed.wait(), 30)


async def test_version_1_is_read_and_a_later_one_is_reported():
    backend, output = MemoryBackend(), json.dumps([{"id": "msg_1"}]).encode()
    owner = f"key:{hashlib.sha256(b'key').hexdigest()}"
    for version in ("1", "2"):
        record = {"version": version.encode(), "owner": owner.encode(), "output": output}
        await backend.put(f"beamsplit:response:resp_{version}", record | {"new": b""}, 60, 1000)
    store = ResponseStore(StoreSettings(), backend)
    assert await store.read_one("resp_1", owner, ["output"]) == [output]
    with pytest.raises(Unavailable, match="version 2"):
        await store.read_one("resp_2", owner, ["output"])


def test_a_bad_url_is_refused_without_showing_its_password():
    with pytest.raises(ConfigError, match=r"args\.store\.url: write it as redis://") as error:
        parse_settings({"models": [scripted_model()], "store": {"url": "http://:secret@host"}})
    assert "secret" not in str(error.value)
