"""The store in a real Redis, which also stops, hangs and fills up."""

import json
import subprocess
import sys

import pytest

from beamsplit.store import backend
from tests.inprocess import serving
from tests.scripted import say, scripted_model
from tests.servers import KEY, Endpoint, quiet_environment
from tests.suites.records import RecordsContract
from tests.suites.store import IMAGE, StoreContract, reference, respond, storing, user
from tests.support.downloads import SMOLVLM
from tests.support.redis_server import redis_server
from tests.support.release import extract_release

WRITE_WITH_THE_RELEASE = """
import json, sys
from tests.inprocess import serving
args, first = json.loads(sys.argv[1])
with serving(args) as server:
    first = server.send("/v1/responses", first).json
    body = {"input": "SAY(Two)END", "previous_response_id": first["id"]}
    second = server.send("/v1/responses", body).json
    items = server.send(f"/v1/responses/{second['id']}/input_items").json
    server.send("/v1/responses", {"input": "SAY(Three)END", "previous_response_id": second["id"]})
    print(json.dumps([first, second, items, list(server.backend.generations[-1].token_ids)]))
"""


class TestInRedis(StoreContract, RecordsContract):
    @pytest.fixture(scope="class")
    @classmethod
    def url(cls):
        with redis_server() as server:
            yield server.url


@pytest.fixture
def redis():
    with redis_server() as server:
        yield server


def test_what_the_release_wrote_opens_whole(redis, tmp_path):
    (keys := tmp_path / "keys").write_text(f"{KEY} other")
    args = {
        "models": [scripted_model(source=SMOLVLM)],
        "ingress": {"api_keys_file": str(keys)},
        "store": {"url": redis.url},
    }
    opening = {"input": [{"role": "user", "content": [IMAGE]}, user("Grüße")]}
    code = extract_release(tmp_path / "code")
    printed = subprocess.check_output(
        [sys.executable, "-c", WRITE_WITH_THE_RELEASE, json.dumps([args, opening])],
        cwd=code,
        env=quiet_environment(tmp_path, PYTHONPATH=str(code)),
    )
    first, second, items, prompt = json.loads(printed.splitlines()[-1])
    path = f"/v1/responses/{second['id']}"
    assert redis.client.hget(f"beamsplit:response:{second['id']}", "version") == b"1"
    with serving(args) as server:
        assert server.send(path).json == second
        assert server.send(f"{path}/input_items").json == items
        assert Endpoint(server.url, "other").send(path).status == 404
        assert respond(server, input=[reference(first["output"][0]), user("Hi")]).status == 200
        third = respond(server, "Three", previous_response_id=second["id"]).json
        assert list(server.backend.generations[-1].token_ids) == prompt
        server.client.responses.delete(second["id"])
        assert server.send(path).status == 404
        assert not redis.client.exists(f"beamsplit:response:{second['id']}")
        assert (
            server.send(f"/v1/responses/{third['id']}/input_items").json["data"][2:]
            == items["data"]
        )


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
    monkeypatch.setattr(backend, "TIMEOUT_S", 1)
    with storing(url=redis.url) as server:
        first, second = respond(server, "one").json, respond(server, "two").json
        redis.process.popen.suspend()
        assert server.send(f"/v1/responses/{first['id']}").status == 503
        redis.process.popen.resume()
        assert server.send(f"/v1/responses/{second['id']}").json == second


def test_a_small_redis_is_shared_fairly_before_its_own_eviction_starts(redis, tmp_path):
    redis.client.config_set("maxmemory", "8mb")
    (keys := tmp_path / "keys").write_text(f"{KEY} other")
    args = {"models": [scripted_model()], "ingress": {"api_keys_file": keys}}
    with serving(args | {"store": {"url": redis.url}}) as server:
        other = Endpoint(server.url, "other")
        theirs, own = respond(other).json["id"], []
        for n in range(60):
            bulky = {"type": "reasoning", "encrypted_content": f"{n:02}" * 100_000}
            own.append(respond(server, input=[bulky, user("Hi")], store=True).json["id"])
        assert other.send(f"/v1/responses/{theirs}").status == 200
        assert [server.send(f"/v1/responses/{own[n]}").status for n in (0, -1)] == [404, 200]


def test_a_full_redis_is_reported_and_the_log_holds_no_prompt_or_password(redis, caplog):
    redis.client.config_set("maxmemory-policy", "noeviction", "maxmemory", "1")
    with storing(url=redis.url) as server:
        assert respond(server, "private", store=True).status == 503
    assert "maxmemory" in caplog.text
    assert not any(word in caplog.text for word in ("private", "resp_", "test-password"))
