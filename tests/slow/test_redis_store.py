"""Stored responses in a real Redis, which also stops, hangs and fills up."""

import json

import pytest

from beamsplit.store import redis as redis_backend
from tests.scripted import say
from tests.suites.store import StoreContract, respond, storing
from tests.support.redis_server import redis_server


class TestInRedis(StoreContract):
    @pytest.fixture(scope="class")
    @classmethod
    def url(cls):
        with redis_server() as server:
            yield server.url


@pytest.fixture
def redis():
    with redis_server() as server:
        yield server


def test_a_record_is_one_hash_with_a_version_an_owner_and_an_expiry(redis):
    with storing(url=redis.url, ttl_s=1000) as server:
        response = respond(server).json
    key = f"beamsplit:response:{response['id']}"
    assert redis.client.keys() == [key.encode()]
    assert 0 < redis.client.ttl(key) <= 1000
    record = {field.decode(): value for field, value in redis.client.hgetall(key).items()}
    assert (record.pop("version"), record.pop("owner")) == (b"1", b"anyone")
    stored = {field: json.loads(value) for field, value in record.items()}
    assert stored.pop("response") | {"output": stored.pop("output")} == response
    assert [item["content"] for item in stored.pop("input")] == [
        [{"type": "input_text", "text": "SAY(Hi)END"}]
    ]
    assert stored == {}


def test_an_outage_fails_only_the_requests_that_need_the_store(redis, caplog):
    with storing(url=redis.url) as server:
        response_id = respond(server).json["id"]
        path = f"/v1/responses/{response_id}"
        redis.process.popen.kill()
        redis.stop()
        assert server.chat(messages=say("Hi")).status == respond(server, store=False).status == 200
        assert respond(server).json["store"] is False
        assert "was not stored" in caplog.text
        for answer in (
            server.send(path),
            respond(server, store=True),
            respond(server, store=False, previous_response_id=response_id),
        ):
            assert (answer.status, answer.error["code"]) == (503, "store_unavailable")
        assert respond(server, store=True, stream=True).events[-1]["type"] == "response.failed"
        redis.start()
        assert server.send(path).status == 200
        redis.stop()
        redis.start()
        assert server.send(path).status == 200, "a stale connection was used"


def test_a_redis_that_hangs_is_given_up_on(redis, monkeypatch):
    monkeypatch.setattr(redis_backend, "TIMEOUT_S", 1)
    with storing(url=redis.url) as server:
        first, second = respond(server, "one").json, respond(server, "two").json
        redis.process.popen.suspend()
        assert server.send(f"/v1/responses/{first['id']}").status == 503
        redis.process.popen.resume()
        assert server.send(f"/v1/responses/{second['id']}").json == second


def test_a_full_redis_is_reported_and_the_log_holds_no_prompt_or_password(redis, caplog):
    redis.client.config_set("maxmemory-policy", "noeviction", "maxmemory", "1")
    with storing(url=redis.url) as server:
        assert respond(server, "private", store=True).status == 503
    assert "maxmemory" in caplog.text
    assert not any(word in caplog.text for word in ("private", "resp_", "test-password"))
