"""`beamsplit verify` against the real HTTP application, with tiny random models behind it."""

import json
import os
import re
import socket
import subprocess
import sys
import threading
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, replace
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

from beamsplit.admission.states import ModelState
from beamsplit.errors import ReplicaLost, Unavailable
from graphs import cli
from tests.inprocess import LocalBackend, serving
from tests.scripted import scripted_model
from tests.servers import KEY, ROOT, free_port
from tests.suites.verify import TEXT_CHECKS
from tests.support.tiny_retrieval import on_transformers, tiny_embedder, tiny_reranker
from tests.tiny import tiny_checkpoint

HOSTILE = "\x1b]0;title\x07\x1b[2J\x9b1m\u202eone\r\ntwo"


class Replicas(LocalBackend):
    """Stands in for Serve: `sleepy` wakes at its second request, and two models never start."""

    wake_calls = 0

    async def states(self):
        return await super().states() | {
            "sleepy": ModelState("ready" if self.wake_calls > 1 else "asleep"),
            "stuck": ModelState("starting", 0, "No GPU", "waiting_for_resources", "Out of memory"),
            "broken": ModelState("failed", 0, f"CUDA out of memory.{HOSTILE}"),
        }

    async def generate(self, model, generation, **options):
        self.wake_calls += model == "sleepy"
        if (await self.states())[model].state != "ready":
            raise Unavailable(f"Model {model!r} has no replica.")
        async with aclosing(super().generate(model, generation, **options)) as deltas:
            async for delta in deltas:
                yield replace(delta, text=HOSTILE) if model == "hostile" else delta
                if model == "dying" and not delta.finish_reason:
                    raise ReplicaLost("The replica died.")


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("verify")
    (folder / "keys").write_text(KEY)
    text = str(tiny_checkpoint("text"))
    kinds = {"text": "text", "sleepy": "text", "qwen2-vl": "qwen2-vl", "llava": "llava"}
    models = [
        {"name": name, "source": str(tiny_checkpoint(kind)), "engine": "transformers"}
        for name, kind in kinds.items()
    ]
    scripted = ("no-grammar", "hostile", "dying", "stuck", "broken")
    models += [scripted_model(name, source=text) for name in scripted]
    models.append(scripted_model("absent", source=str(folder / "absent")))
    with serving({"models": models, "ingress": {"api_keys_file": folder / "keys"}}, Replicas) as up:
        yield up


@dataclass
class Run:
    failed: bool
    out: str
    err: str

    @property
    def results(self):
        return {result["check"]: result for result in json.loads(self.out)["results"]}


@pytest.fixture
def verify(capsys, monkeypatch):
    # The command sets Ray's variables, which must not outlive the test.
    monkeypatch.setattr("os.environ", {"BEAMSPLIT_API_KEY": KEY})

    def verify(*arguments):
        code = None
        try:
            cli.main(["verify", *arguments])
        except SystemExit as ending:
            code = ending.code
        out, err = capsys.readouterr()
        return Run(bool(code), out, err + (code if isinstance(code, str) else ""))

    return verify


@contextmanager
def gateway(server, on_reply=lambda text: text, on_request=lambda body: None):
    """A proxy that passes on only `/v1`, and may damage what goes through it."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self, body=None):
            answer = server.send(self.path if self.path.startswith("/v1/") else "/hidden", body)
            self.send_response_only(answer.status)
            self.send_header("Content-Type", answer.headers["Content-Type"])
            self.end_headers()
            self.wfile.write(on_reply(answer.text).encode())

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            on_request(body)
            self.do_GET(body)

    with HTTPServer(("127.0.0.1", 0), Handler) as proxy:
        threading.Thread(target=proxy.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_port}"
        proxy.shutdown()


@pytest.mark.parametrize(
    ("model", "media"), [("text", []), ("llava", ["photo"]), ("qwen2-vl", ["photo", "clip"])]
)
def test_random_weights_pass_every_check_that_their_model_takes(server, verify, model, media):
    run = verify(server.url, "--model", model, "--json")
    outcomes = {check: result["outcome"] for check, result in run.results.items()}
    assert outcomes == dict.fromkeys(TEXT_CHECKS + media, "passed"), run.out
    assert not run.failed
    assert run.results["tool_call"]["answer"].startswith('get_weather({"city":')
    assert run.results["stream"]["first_token_s"] > 0
    assert run.results["stream"]["tokens_per_s"] > 0


def test_routes_pass_whichever_of_their_models_answers(verify, tmp_path):
    kinds = {"text": "text", "eyes": "qwen2-vl"}
    models = [on_transformers(name, tiny_checkpoint(kind)) for name, kind in kinds.items()]
    models.append(on_transformers("e", tiny_embedder(tmp_path / "e")))
    models += [on_transformers(name, tiny_reranker(tmp_path / name)) for name in ("r1", "r2")]
    routes = [
        {"name": "chat", "targets": [{"model": "text"}], "fallbacks": ["eyes"]},
        {"name": "embed", "targets": [{"model": "e"}]},
        {"name": "rank", "targets": [{"model": "r1"}, {"model": "r2"}]},
    ]
    with serving({"models": models, "routes": routes}) as server:
        run = verify(server.url, *(f"--model={route['name']}" for route in routes), "--json")
    outcomes = {check: result["outcome"] for check, result in run.results.items()}
    assert outcomes == dict.fromkeys([*TEXT_CHECKS, "photo", "clip", "embed", "rerank"], "passed")
    assert run.results["photo"]["model"] == "chat"


def test_the_table_has_a_row_for_each_check(server, verify):
    run = verify(f"{server.url}/v1/", "--model", "text")
    assert re.search(r"^text +tool_call +passed +[\d,]+ ms +[\d,.]+ +get_weather", run.out, re.M)
    assert "\n4 passed." in run.out


def test_a_sleeping_model_is_woken(server, verify):
    run = verify(server.url, "--model", "sleepy")
    assert "Waiting for sleepy, which is asleep" in run.err
    assert not run.failed, run.out


@pytest.mark.parametrize(("key", "cause"), [("wrong", "refused the API key"), ("", "needs an API")])
def test_a_wrong_key_is_named(server, verify, key, cause):
    run = verify(server.url, "--key", key)
    assert run.failed
    assert cause in run.err


def test_an_unreachable_server_is_named_and_no_heavy_library_is_loaded():
    url = f"127.0.0.1:{free_port()}"
    command = [sys.executable, "-X", "importtime", "-m", "graphs.cli", "verify", url, "--json"]
    run = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    report = json.loads(run.stdout)
    assert (run.returncode, report["ok"]) == (1, False)
    assert f"cannot reach http://{url}" in report["error"]
    imported = set(re.findall(r"\| +(\w+)$", run.stderr, re.M))
    assert imported & {"openai", "ray", "torch", "transformers"} == {"openai"}


def test_nothing_meant_for_openai_is_sent(verify):
    names = ["API_KEY", "ADMIN_KEY", "ORG_ID", "PROJECT_ID", "CUSTOM_HEADERS"]
    os.environ |= {f"OPENAI_{name}": "x-token: private" for name in names}
    with socket.create_server(("127.0.0.1", 0)) as silent:
        verify(f"127.0.0.1:{silent.getsockname()[1]}", "--key", "", "--timeout", "2")
        with silent.accept()[0] as connection:
            request = connection.recv(65536).lower()
    assert b"x-session-id" in request
    assert b"private" not in request
    assert b"authorization" not in request


def test_a_silent_server_is_given_up(verify):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        run = verify(f"127.0.0.1:{silent.getsockname()[1]}", "--timeout", "0.2")
    assert run.failed
    assert "no full reply in 0.2 s" in run.err


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("broken", "CUDA out of memory"),
        ("absent", "cannot be loaded"),
        ("stuck", "starting (waiting for resources): No GPU; its last try failed: Out of memory"),
    ],
)
def test_a_model_that_cannot_start_is_named_with_its_cause(server, verify, model, cause):
    run = verify(server.url, "--model", model, "--timeout", "3", "--json")
    assert run.failed
    assert list(run.results) == ["start"]
    assert cause in run.results["start"]["reason"]


def test_a_failed_model_is_not_waited_for_where_the_status_is_hidden(server, verify):
    with gateway(server) as url:
        run = verify(url, "--model", "absent", "--timeout", "20", "--json")
    assert run.results["start"]["reason"].startswith("HTTP 503")


def test_a_model_that_never_stops_reasoning_is_skipped(server, verify):
    def as_reasoning(text):
        return text.replace('"delta":{"content"', '"delta":{"reasoning_content"')

    with gateway(server, on_reply=as_reasoning) as url:
        run = verify(url, "--model", "no-grammar", "--json")
    assert run.results["json_schema"]["outcome"] == "skipped"


def test_an_engine_that_ignores_grammars_fails_after_another_model_has(server, verify):
    run = verify(server.url, "--model", "broken", "--model", "no-grammar", "--json")
    failed = [check for check, result in run.results.items() if result["outcome"] == "failed"]
    assert failed == ["start", "tool_call", "json_schema"]


def test_an_error_in_the_middle_of_a_stream_is_named(server, verify):
    run = verify(server.url, "--model", "dying", "--json")
    assert "ended with an error: The replica died" in run.results["stream"]["reason"]


@pytest.mark.parametrize(
    ("right", "wrong", "check", "cause"),
    [
        (r"data: \[DONE\]", "", "stream", "without [DONE]"),
        (r'"delta":{"role":"assistant"}', '"delta":{}', "stream", "role"),
        (r'("delta":{},.*?"finish_reason":)"\w+"', r"\1null", "stream", "finish_reason"),
        (r'data: .*"choices":\[\].*', "", "stream", "usage"),
        (r'"completion_tokens":32', '"completion_tokens":33', "chat", "the limit was 32"),
        (r'"model":"text"', '"model":"other"', "start", "from the model 'other'"),
        (r'"name":"get_weather"', '"name":"get_time"', "tool_call", "get_time"),
        (r'"id":"call_\w+"', '"id":null', "tool_call", "no id"),
        (r'"arguments":""', '"arguments":"["', "tool_call", "wrong form"),
        (r'{"role":"assistant"}', '{"role":"assistant","content":"!"}', "json_schema", "form"),
    ],
)
def test_a_reply_of_the_wrong_form_fails(server, verify, right, wrong, check, cause):
    with gateway(server, on_reply=lambda text: re.sub(right, wrong, text)) as url:
        run = verify(url, "--model", "text", "--json")
    assert run.failed
    assert cause in run.results[check]["reason"]


def test_media_that_never_reach_the_model_fail(server, verify):
    def drop_media(body):
        if isinstance(parts := body["messages"][0]["content"], list):
            del parts[:-1]

    with gateway(server, on_request=drop_media) as url:
        run = verify(url, "--model", "qwen2-vl", "--json")
    failed = [check for check, result in run.results.items() if result["outcome"] == "failed"]
    assert failed == ["photo", "clip"]


@pytest.mark.parametrize("flags", [[], ["--json"]])
def test_a_servers_text_cannot_drive_the_terminal(server, verify, flags):
    run = verify(server.url, "--model", "hostile", "--model", "broken", *flags)
    assert run.out.count("0;title") > 2
    assert (run.out + run.err).replace("\n", "").isprintable()


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--model", "txet"], "no model 'txet'; it lists text"),
        (["--timeout", "0"], "above 0"),
        (["--key", "one\ntwo"], "one line"),
    ],
)
def test_a_bad_flag_is_named(server, verify, flags, cause):
    run = verify(server.url, *flags)
    assert run.failed
    assert cause in run.err


@pytest.mark.parametrize("url", ["", "ftp://127.0.0.1", "127.0.0.1:port", "http://[::1"])
def test_a_bad_url_is_named(verify, url):
    assert "is not a URL" in verify(url).err


def test_a_wrong_path_is_named(server, verify):
    assert "HTTP 404 from /api/v1/models" in verify(f"{server.url}/api").err
