"""A server that is stopping refuses new requests, and tells the open ones why they end."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

from beamsplit.errors import Unavailable
from beamsplit.runtime.cutoff import Cutoff
from tests.cluster.clients import CHAT, Stream, counts_upwards, request
from tests.inprocess import serving
from tests.scripted import scripted_model
from tests.servers import eventually

STOPPING = Unavailable("The server is stopping.", code="server_stopping")
ENDLESS = {
    CHAT: request("m", max_tokens=4000),
    "/v1/completions": {"model": "m", "prompt": "Count.", "max_tokens": 4000},
    "/v1/messages": request("m", max_tokens=4000),
    "/v1/responses": {"model": "m", "input": "Count."},
}


class CutoffWithLoop(Cutoff):
    def guard(self):
        self.loop = asyncio.get_running_loop()
        return super().guard()


@pytest.fixture
def server(monkeypatch, tmp_path):
    requests = CutoffWithLoop()
    monkeypatch.setattr("beamsplit.api.app.Cutoff", lambda: requests)
    model = scripted_model("m", engine_args={"delay_s": 0.02, "running": str(tmp_path)})
    with serving({"models": [model], "ingress": {"keep_alive_s": 0.05}}) as server:
        server.requests, server.count_replies = requests, lambda: len(list(tmp_path.iterdir()))
        yield server


def test_while_it_drains_new_requests_get_503_and_open_ones_finish(server):
    stream = Stream(server, request("m", max_tokens=25)).wait_until_flowing()
    server.requests.refuse(STOPPING)
    refused = server.chat(**request("m"))
    assert (refused.status, refused.error["code"]) == (503, "server_stopping")
    assert refused.headers["Retry-After"]
    assert server.send("/health").status == 503
    text, tokens = stream.finished()
    assert (counts_upwards(text), tokens) == (True, 25)
    eventually(lambda: not len(server.requests))


def test_a_cut_ends_every_protocols_stream_with_its_error_event_and_whole_replies_with_503(server):
    with ThreadPoolExecutor(len(ENDLESS)) as pool:
        wholes = [pool.submit(server.send, path, body) for path, body in ENDLESS.items()]
        streams = [server.open(path, body | {"stream": True}) for path, body in ENDLESS.items()]
        eventually(lambda: server.count_replies() == 2 * len(ENDLESS))
        server.requests.loop.call_soon_threadsafe(server.requests.cut, STOPPING)
    for whole in wholes:
        assert whole.result().status == 503
        assert whole.result().error["message"] == STOPPING.message
    chat, completion, message, response = (stream.read().decode() for stream in streams)
    for text in (chat, completion):
        assert text.endswith('"code":"server_stopping"}}\n\ndata: [DONE]\n\n')
    assert message.split("event: ")[-1].startswith("error\n") and STOPPING.message in message
    assert response.split("event: ")[-1].startswith("response.failed\n")
    eventually(lambda: server.count_replies() == 0)


async def test_a_request_that_is_also_cancelled_by_its_client_stays_cancelled():
    requests = Cutoff()

    async def wait():
        with requests.guard():
            await asyncio.Future()

    task = asyncio.create_task(wait())
    await asyncio.sleep(0)
    requests.cut(STOPPING)
    task.cancel()
    await asyncio.wait([task])
    assert task.cancelled() and not len(requests)
