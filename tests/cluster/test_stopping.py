"""One `beamsplit serve`, from a start with a broken model to its second signal."""

import signal
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.cluster.clients import Stream, counts_upwards, request
from tests.cluster.fragile import fragile
from tests.servers import beamsplit_serve, eventually, write_config

NO_CPU = {"resources": {"cpus": 0}}
ENDLESS = 5000


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopping")
    (running := folder / "running").mkdir()
    model = fragile("m", folder, delay_s=0.05, running=str(running)) | NO_CPU
    broken = model | {"name": "broken", "engine": "no_such_module:Engine"}
    config = write_config(folder, {"models": [model, broken], "ingress": NO_CPU, "media": NO_CPU})
    with beamsplit_serve("--config", config) as server:
        server.folder, server.count_replies = folder, lambda: len(list(running.iterdir()))
        yield server


def test_a_broken_model_is_named_and_the_other_is_served(server):
    assert "warning: 'broken' failed to start: engine 'no_such_module" in server.process.output
    assert server.chat(**request("m")).status == 200
    state = server.states()["broken"]
    assert state["state"] == "failed" and state["next_try_s"] > 60
    assert server.chat(**request("broken")).error["code"] == "model_failed"


def test_one_signal_lets_requests_finish_and_a_second_ends_them_with_an_error(server):
    family = server.process.family()
    with ThreadPoolExecutor() as pool:
        short_whole, long_whole = (
            pool.submit(server.chat, **request("m", max_tokens=count)) for count in (150, ENDLESS)
        )
        short, long = (Stream(server, request("m", max_tokens=count)) for count in (150, ENDLESS))
        eventually(lambda: server.count_replies() == 4)
        server.process.popen.terminate()
        eventually(lambda: server.send("/health").status == 503)
        assert server.chat(**request("m")).error["code"] == "server_stopping"
        assert short.is_alive()

        text, tokens = short.finished()
        assert (counts_upwards(text), tokens) == (True, 150)
        assert short_whole.result().json["choices"][0]["message"]["content"] == text
        assert long.is_alive() and not (server.folder / "m.shutdown").exists()

        server.process.popen.send_signal(signal.SIGINT)
        long.join(30)
    assert (long.events[-2]["error"]["code"], long.events[-1]) == ("server_stopping", "[DONE]")
    assert (long_whole.result().status, long_whole.result().error["code"]) == (
        503,
        "server_stopping",
    )
    assert server.process.popen.wait(60) == 0
    assert (server.folder / "m.shutdown").exists()
    assert "Traceback" not in server.process.output.partition("Stopping.")[2]
    assert not [p for p in family if p.is_running() and p.status() != psutil.STATUS_ZOMBIE]
