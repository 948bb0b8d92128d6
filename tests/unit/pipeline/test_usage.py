"""A request needs no connection, and everything that reports its usage agrees."""

import asyncio
import json
import logging
from collections import defaultdict
from contextlib import suppress

import pytest

from beamsplit.admission.usage import Caller
from beamsplit.conversation import Conversation, Message
from beamsplit.errors import ApiError, RateLimited, ReplicaLost, Unavailable
from beamsplit.pipeline.gateway import Gateway
from beamsplit.pipeline.request import Request
from beamsplit.pipeline.retrieval.request import EmbedRequest, Passage, Truncation
from beamsplit.settings import parse_settings
from beamsplit.store.activity import Activity
from beamsplit.store.shared import proxy
from tests.inprocess import LocalBackend, recording_metrics, serving
from tests.scripted import say, scripted_model
from tests.servers import eventually
from tests.support.tiny_retrieval import on_transformers, tiny_embedder

LIMIT = 1000
TEAMS = f"teams: [{{name: lab, keys: [k], tokens_per_minute: {LIMIT}, max_concurrent: 1}}]"
LAB = Caller("id", team="lab")
PROMPT = (list(range(100, 110)),)
DOWN, LOST, HANG_UP = Unavailable("Down."), ReplicaLost("Lost."), asyncio.CancelledError()


class Interrupted(LocalBackend):
    """Each of `endings` is a number of tokens, and what an attempt raises after them."""

    def __init__(self, settings):
        super().__init__(settings)
        self.endings = []

    async def generate(self, model, generation, **options):
        tokens, fault = self.endings.pop(0) if self.endings else (None, None)
        if tokens == "queued":
            raise fault
        async for delta in super().generate(model, generation, **options):
            if tokens == 0:
                raise fault
            tokens = tokens and tokens - 1
            yield delta


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    folder = tmp_path_factory.mktemp("usage")
    (folder / "teams.yaml").write_text(TEAMS)
    models = [
        *map(scripted_model, ("m", "spare")),
        on_transformers("e", tiny_embedder(folder / "e")),
    ]
    routes = [{"name": "r", "targets": [{"model": "m"}], "fallbacks": ["spare"]}]
    ingress = {"teams_file": folder / "teams.yaml"}
    return parse_settings({"models": models, "routes": routes, "ingress": ingress})


@pytest.fixture(scope="module")
def warm(settings):
    """Loading tokenizers and engines is slow, so every gateway here shares them."""
    backend = Interrupted(settings)
    catalogue = Gateway(settings, backend, None).catalogue
    asyncio.run(catalogue.warm(catalogue.settings))
    return backend, catalogue


@pytest.fixture
async def gateway(settings, warm, monkeypatch):
    monkeypatch.setattr("beamsplit.pipeline.gateway.Catalogue", lambda *_: warm[1])
    monkeypatch.setattr("beamsplit.telemetry.recorder.PERIOD_S", 0.01)
    gateway = Gateway(settings, warm[0], recording_metrics(records := defaultdict(list)))
    gateway.records, gateway.endings = records, warm[0].endings
    await gateway.warm()
    return gateway


async def ask(gateway, request):
    with gateway.open(LAB) as lifetime:
        if isinstance(request, EmbedRequest):
            return await gateway.pool(request, lifetime)
        return await (await gateway.answer(request, lifetime)).whole()


async def test_a_request_with_no_connection_is_answered_counted_and_limited(gateway):
    chat = Conversation((Message("user", ("SAY(Hi)END",)),))
    (choice,) = await ask(gateway, Request(chat, "m"))
    assert choice.content == "Hi"
    tags = {"model": "m", "team": "lab", "status": "200"}
    assert gateway.records["beamsplit_team_requests"] == [(1, tags)]
    with gateway.open(LAB) as first:
        await gateway.answer(Request(chat, "m"), first)
        with pytest.raises(RateLimited, match="1 requests open at once"):
            await ask(gateway, Request(chat, "m"))


def raw(model="m", max_tokens=8, **fields):
    return Request(PROMPT, model, max_tokens=max_tokens, **fields)


ENDINGS = {
    "answered": (raw(), [], (200, 10, 8)),
    "streamed": (raw(stream=True), [], (200, 10, 8)),
    "with three choices": (raw(n=3), [], (200, 10, 24)),
    "with no tokens wanted": (raw(max_tokens=0), [], (200, 10, 0)),
    "embedded": (EmbedRequest("e", [Passage("a cat", "input")], Truncation()), [], (200, 4, 0)),
    "refused as invalid": (raw(stop_token_ids=[10**7]), [], (400, 0, 0)),
    "refused by the limit": (raw(max_tokens=LIMIT), [], (400, 0, 0)),
    "failed before a token": (raw(), [(0, DOWN)], (503, 0, 0)),
    "failed midway": (raw(), [(3, DOWN)], (503, 10, 3)),
    "failed midway in a stream": (raw(stream=True), [(3, DOWN)], (503, 10, 3)),
    "failed by a bug": (raw(), [(0, KeyError())], (500, 0, 0)),
    "hung up in the queue": (raw(), [("queued", HANG_UP)], (499, 0, 0)),
    "hung up in the prefill": (raw(), [(0, HANG_UP)], (499, 10, 0)),
    "timed out midway": (raw(), [(5, HANG_UP)], (499, 10, 5)),
    "hung up midway in a stream": (raw(stream=True), [(5, HANG_UP)], (499, 10, 5)),
    "started again": (raw(), [(5, LOST)], (200, 10, 8)),
    "resumed": (raw(stream=True), [(5, LOST)], (200, 10, 8)),
    "answered by a fallback": (raw("r"), [(5, DOWN)], (200, 10, 8)),
    "failed by every model": (raw("r"), [(0, DOWN), (0, DOWN)], (503, 0, 0)),
}


@pytest.mark.parametrize("ending", ENDINGS)
async def test_the_log_the_metrics_the_console_and_the_limit_agree(gateway, caplog, ending):
    request, gateway.endings[:], (status, read, written) = ENDINGS[ending]
    caplog.set_level(logging.INFO, "beamsplit.requests")
    with suppress(ApiError, KeyError, asyncio.CancelledError):
        await ask(gateway, request)

    (line,) = (r.message for r in caplog.records if r.name == "beamsplit.requests")
    line = json.loads(line.removeprefix("request "))
    assert (line["status"], line["prompt_tokens"], line["completion_tokens"]) == (
        status,
        read,
        written,
    )

    for prefix in ("beamsplit_", "beamsplit_team_"):
        assert [tags["status"] for _, tags in gateway.records[f"{prefix}requests"]] == [str(status)]
        counted = (gateway.records[f"{prefix}{kind}_tokens"] for kind in ("prompt", "completion"))
        assert [sum(value for value, _ in values) for values in counted] == [read, written]

    activity, rows = proxy(gateway.shared, Activity), []
    async with asyncio.timeout(10):
        while not sum(row.requests for row in rows):
            await asyncio.sleep(0.01)
            rows = (
                await activity.report("5m", "lab", dict.fromkeys(["m", "spare", "e"], 1), ["r"])
            ).usage
    assert sum(row.prompt_tokens for row in rows) == read
    assert sum(row.completion_tokens for row in rows) == written

    with gateway.open(LAB) as probe:
        await gateway.answer(raw(max_tokens=1), probe)
        assert probe.usage.rate_limits.tokens_left == LIMIT - read - written - 11


def test_counting_tokens_is_not_a_request():
    with serving({"models": [scripted_model()]}) as server:
        bodies = {
            "/tokenize": {"messages": say("Hi")},
            "/detokenize": {"tokens": [1]},
            "/v1/messages/count_tokens": {"messages": say("Hi")},
            "/v1/responses/input_tokens": {"input": "Hi"},
            "/v1/chat/completions": {"messages": say("Hi")},
        }
        assert {server.send(path, body).status for path, body in bodies.items()} == {200}
        (row,) = eventually(
            lambda: [r for r in server.send("/console/data").json["usage"] if r["prompt_tokens"]],
            10,
        )
        assert row["requests"] == len(server.metrics["beamsplit_requests"]) == 1
