"""Keys, CORS, and models whose files are missing."""

import json
import shutil
import socket

import httpx2
import pytest

from beamsplit.admission.teams.operators import read_keys
from beamsplit.errors import ConfigError
from beamsplit.settings import IngressSettings
from tests.inprocess import serving
from tests.scripted import say, scripted_model
from tests.servers import KEY, eventually
from tests.tiny import tiny_checkpoint

ORIGIN = "https://app.example"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("access")
    (folder / "keys").write_bytes(f"\ufeffother\r\n{KEY}\r\n".encode())
    args = {
        "models": [
            scripted_model("absent", source=str(folder / "absent")),
            scripted_model(source=str(tiny_checkpoint("text"))),
        ],
        "fallback_model": "scripted",
        "ingress": {"api_keys_file": folder / "keys", "cors_origins": [ORIGIN]},
    }
    with serving(args) as endpoint:
        endpoint.folder = folder
        yield endpoint


@pytest.mark.parametrize("path", ["/v1/models", "/status", "/tokenize", "/v1/chat/completions"])
@pytest.mark.parametrize("header", ["", "Bearer ", "Bearer wröng", f"Basic {KEY}"])
def test_a_route_refuses_anything_but_a_key(server, path, header):
    answer = server.send(path, headers={"Authorization": header})
    assert (answer.status, answer.error["code"]) == (401, "invalid_api_key")


def test_any_listed_key_works_and_health_needs_none(server):
    assert server.send("/v1/models", headers={"Authorization": "bearer other"}).status == 200
    assert server.send("/health", headers={"Authorization": ""}).status == 200


def test_keys_come_from_the_environment(monkeypatch):
    monkeypatch.delenv("BEAMSPLIT_API_KEYS", raising=False)
    assert read_keys(IngressSettings()) == []
    monkeypatch.setenv("BEAMSPLIT_API_KEYS", "a, b")
    assert read_keys(IngressSettings()) == ["a", "b"]


def test_a_secret_that_is_empty_or_missing_fails_closed(monkeypatch, tmp_path):
    (tmp_path / "blank").write_text("\n")
    for configured in (
        {"api_keys_env": "NOT_SET_ANYWHERE"},
        {"api_keys_file": tmp_path / "blank"},
        {"api_keys_file": tmp_path / "absent"},
    ):
        with pytest.raises(ConfigError):
            read_keys(IngressSettings(**configured))
    monkeypatch.setenv("BEAMSPLIT_API_KEYS", "")
    with pytest.raises(ConfigError, match="BEAMSPLIT_API_KEYS holds no API key"):
        read_keys(IngressSettings())


def test_cors_admits_only_configured_origins(server):
    def allowed(endpoint, origin):
        answer = endpoint.send("/v1/models", headers={"Origin": origin})
        return answer.headers["access-control-allow-origin"]

    assert allowed(server, ORIGIN) == ORIGIN
    assert allowed(server, "https://other.example") is None
    with serving({"models": [scripted_model()]}) as plain:
        assert allowed(plain, ORIGIN) is None


def test_a_model_with_missing_files_gets_503_alone_and_heals(server):
    answer = server.chat(model="absent", messages=say("Hi"))
    assert (answer.status, "neither a folder" in answer.error["message"]) == (503, True)
    assert server.states()["absent"]["state"] == "failed"
    for name in ("auto", "anything-else"):
        assert server.chat(model=name, messages=say("Hi")).json["model"] == "scripted"

    shutil.copytree(tiny_checkpoint("text"), server.folder / "absent")
    eventually(lambda: server.chat(model="absent", messages=say("Hi")).status == 200)


@pytest.mark.parametrize(
    "text",
    [
        "# team search\na  # alice, bob\nb#1\n",
        "\ufeff# team search\r\na\t# alice, bob\r\n\r\nb#1",
        "  #team search\ra #alice\rb#1\r",
    ],
)
def test_a_comment_in_a_key_file_is_no_key(tmp_path, monkeypatch, text):
    monkeypatch.delenv("BEAMSPLIT_API_KEYS", raising=False)
    (tmp_path / "keys").write_bytes(text.encode())
    assert read_keys(IngressSettings(api_keys_file=tmp_path / "keys")) == ["a", "b#1"]


def test_the_key_file_is_followed_as_it_changes(tmp_path, monkeypatch, caplog):
    def admitted():
        keys = ("old", "new", "fixed", "")
        answers = [endpoint.send("/status", headers={"Authorization": f"Bearer {k}"}) for k in keys]
        return {key for key, answer in zip(keys, answers, strict=True) if answer.status == 200}

    monkeypatch.setenv("BEAMSPLIT_API_KEYS", "fixed")
    (file := tmp_path / "keys").write_text("old\n")
    with serving({"models": [scripted_model()], "ingress": {"api_keys_file": file}}) as endpoint:
        assert admitted() == {"old", "fixed"}
        file.write_text("# old\nnew\n")
        eventually(lambda: admitted() == {"new", "fixed"}, 10)

        file.unlink()
        eventually(lambda: admitted() and "No such file" in caplog.text, 10)
        assert admitted() == {"new", "fixed"}

        file.write_text("# nobody\n")
        eventually(lambda: admitted() == {"fixed"}, 10)
        assert "admits no one" in caplog.text


def test_an_emptied_key_file_does_not_open_the_server(tmp_path, monkeypatch):
    monkeypatch.delenv("BEAMSPLIT_API_KEYS", raising=False)
    (file := tmp_path / "keys").write_text(KEY)
    with serving({"models": [scripted_model()], "ingress": {"api_keys_file": file}}) as endpoint:
        assert endpoint.send("/status").status == 200
        file.write_text("")
        eventually(lambda: endpoint.send("/status").status == 401, 10)
        assert endpoint.send("/status", headers={"Authorization": "Bearer "}).status == 401


@pytest.fixture
def keyless(monkeypatch):
    monkeypatch.delenv("BEAMSPLIT_API_KEYS", raising=False)

    def start(host, **ingress):
        return serving({"models": [scripted_model()], "ingress": ingress}, host=host)

    return start


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "192.0.2.1", ""])
def test_a_keyless_server_beyond_loopback_admits_nobody(keyless, host):
    with keyless(host) as endpoint:
        answer = endpoint.chat(messages=say("Hi"))
        assert (answer.status, "has no API key" in answer.error["message"]) == (401, True)
        assert endpoint.send("/v1/messages", {}).json["error"]["type"] == "authentication_error"


def test_allow_anonymous_admits_any_host_but_does_not_turn_keys_off(keyless, monkeypatch):
    for host in ("0.0.0.0", "127.0.0.1"):
        with keyless(host, allow_anonymous=True) as endpoint:
            assert endpoint.send("/v1/models", headers={"Host": "llm.example"}).status == 200
    monkeypatch.setenv("BEAMSPLIT_API_KEYS", "another")
    with keyless("0.0.0.0", allow_anonymous=True) as endpoint:
        assert endpoint.send("/v1/models").status == 401


def test_a_keyless_local_server_answers_only_to_its_own_names(keyless):
    own = ["localhost", "LOCALHOST.:80", "127.0.0.2:8000", "[::1]", "[::1]:8000", "app.localhost"]
    others = ["evil.example", "localhost.evil.example:8000", "127.0.0.1.evil.example", "192.0.2.1"]
    with keyless("127.0.0.1") as endpoint:
        for host in (*own, socket.gethostname()):
            assert endpoint.send("/v1/models", headers={"Host": host}).status == 200
        for host in others:
            for path in ("/v1/models", "/playground"):
                answer = endpoint.send(path, headers={"Host": host})
                assert (answer.status, host in answer.error["message"]) == (403, True)


@pytest.mark.parametrize("kind", [None, "text/plain", "application/x-www-form-urlencoded"])
def test_a_web_page_cannot_post_to_a_keyless_server_without_asking(keyless, kind):
    body = json.dumps({"messages": say("Hi")})
    with keyless("127.0.0.1") as endpoint:
        headers = {"Content-Type": kind} if kind else {}
        answer = httpx2.post(f"{endpoint.url}/v1/chat/completions", content=body, headers=headers)
        assert (answer.status_code, endpoint.backend.generations) == (400, [])


def test_anonymous_users_do_not_read_each_others_errors(keyless):
    with keyless("0.0.0.0", allow_anonymous=True) as endpoint:
        assert "my secret" in endpoint.chat(messages=say("Hi"), top_p="my secret").text
        (error,) = eventually(lambda: endpoint.send("/console/data").json["errors"], 10)
        assert (error["status"], error["message"]) == (400, None)
