"""The console's data, from two ingress replicas that share one store."""

import asyncio
from collections import defaultdict
from contextlib import AsyncExitStack

import httpx2
import pytest

from beamsplit.api.app import create_app
from beamsplit.pipeline.gateway import Gateway
from beamsplit.settings import parse_settings
from beamsplit.store.backend import StoreDown
from beamsplit.store.shared import SharedObjects
from beamsplit.telemetry import recorder
from tests.inprocess import LocalBackend, recording_metrics
from tests.scripted import say
from tests.support.responses import byte_model

OPERATOR, OTHER_OPERATOR = "operator-1", "operator-2"
TEAMS = """
teams:
  - {name: red, keys: [red-1, red-2], models: [front], max_concurrent: 1}
  - {name: blue, keys: [blue-1], tokens_per_minute: 987654}
"""


class Store(SharedObjects):
    is_down = False
    batches = 0

    async def call(self, kind, method, *arguments):
        self.batches += method == "add"
        if self.is_down:
            raise StoreDown("it is off")
        return await super().call(kind, method, *arguments)


class Held(LocalBackend):
    """A reply waits for `admit`, and after its first token for `finish`."""

    def __init__(self, settings):
        super().__init__(settings)
        self.admit, self.finish = asyncio.Event(), asyncio.Event()
        self.admit.set()
        self.finish.set()

    async def generate(self, *arguments, **options):
        await self.admit.wait()
        async for delta in super().generate(*arguments, **options):
            yield delta
            await self.finish.wait()


class Cluster:
    def __init__(self, settings):
        self.store, self.backend = Store(), Held(settings)
        metrics = recording_metrics(defaultdict(list))
        self.gateways = [Gateway(settings, self.backend, metrics, shared=self.store) for _ in "ab"]
        self.ingresses = [
            httpx2.AsyncClient(transport=httpx2.ASGITransport(app), base_url="http://localhost")
            for app in map(create_app, self.gateways)
        ]

    async def chat(self, key=OPERATOR, ingress=0, id="", **body):
        body = {"model": "chat", "messages": say("Hello."), **body}
        headers = {"x-api-key": key, "x-request-id": id}
        return await self.ingresses[ingress].post(
            "/v1/chat/completions", json=body, headers=headers
        )

    async def get(self, key=OPERATOR, path="/console/data"):
        return await self.ingresses[1].get(path, headers={"x-api-key": key})

    async def overview(self, key=OPERATOR):
        """Once every batch has been sent."""
        await asyncio.gather(*senders())
        return (await self.get(key)).json()

    async def until(self, **wanted):
        async with asyncio.timeout(60):
            while True:
                figures = (await self.get()).json()["models"][0]["figures"]
                if wanted.items() <= figures.items():
                    return figures
                await asyncio.sleep(0.01)


def senders():
    return [task for task in asyncio.all_tasks() if task.get_name() == "Recorder._send_all"]


@pytest.fixture
async def cluster(tmp_path, monkeypatch):
    monkeypatch.setattr(recorder, "PERIOD_S", 0.02)
    (keys := tmp_path / "keys").write_text(f"{OPERATOR} {OTHER_OPERATOR}")
    models = [byte_model(name="chat"), byte_model(name="hush", aliases=["hush-alias"])]
    (teams := tmp_path / "teams.yaml").write_text(TEAMS)
    ingress = {"api_keys_file": str(keys), "teams_file": str(teams)}
    routes = [{"name": "front", "targets": [{"model": "chat"}]}]
    made = Cluster(parse_settings({"models": models, "ingress": ingress, "routes": routes}))
    for gateway in made.gateways:
        await gateway.teams.load()
    async with AsyncExitStack() as stack:
        for client in made.ingresses:
            await stack.enter_async_context(client)
        yield made


async def test_the_page_is_open_and_its_data_needs_a_key(cluster):
    assert (await cluster.get("wrong", "/console")).status_code == 200
    assert (await cluster.get("wrong")).status_code == 401
    assert (await cluster.get()).headers["cache-control"] == "no-store"
    assert (await cluster.overview())["errors"] == []


async def test_a_span_that_is_not_kept_is_refused(cluster):
    answer = await cluster.get(path="/console/data?span=1y")
    assert (answer.status_code, answer.json()["error"]["param"]) == (400, "span")


async def test_usage_is_what_the_replies_reported_through_any_ingress(cluster):
    usages = [(await cluster.chat(ingress=n % 2)).json()["usage"] for n in range(5)]
    await cluster.chat(max_tokens=10**7)
    (row,) = (await cluster.overview())["usage"]
    assert (row["model"], row["requests"], row["failed"], row["refused"]) == ("chat", 6, 1, 0)
    for kind in ("prompt_tokens", "completion_tokens"):
        assert row[kind] == sum(usage[kind] for usage in usages)


async def test_a_request_shows_while_it_waits_and_while_it_runs(cluster):
    cluster.backend.admit.clear()
    cluster.backend.finish.clear()
    replies = asyncio.gather(*(cluster.chat(ingress=n, stream=True) for n in (0, 1)))
    await cluster.until(waiting=2, running=0, first_token_p50_s=None)
    cluster.backend.admit.set()
    figures = await cluster.until(waiting=0, running=2)
    assert figures["first_token_p50_s"] > 0 < figures["tokens_per_s"]
    cluster.backend.finish.set()
    await replies
    await cluster.until(waiting=0, running=0)
    assert (await cluster.overview())["usage"][0]["completion_tokens"] == 2 * (len("Hello.") + 1)


async def test_nothing_is_sent_and_no_task_is_left_without_traffic(cluster):
    await cluster.overview()
    assert (cluster.store.batches, senders()) == (0, [])
    await cluster.chat()
    await cluster.overview()
    assert (cluster.store.batches > 0, senders()) == (True, [])


async def test_a_message_that_may_quote_a_request_is_shown_only_to_its_sender(cluster):
    await cluster.chat(id="quoting", temperature="my secret")
    await cluster.chat(id="lost", messages=say("POISON"))
    await cluster.chat("wrong", id="stranger")
    own, other = [await cluster.overview(key) for key in (OPERATOR, OTHER_OPERATOR)]
    assert "my secret" in own["errors"][-1]["message"]
    assert "my secret" not in str(other)
    rows = [(row["request_id"], row["status"], bool(row["message"])) for row in other["errors"]]
    assert rows == [("stranger", 401, True), ("lost", 503, True), ("quoting", 400, False)]
    assert "owner" not in own["errors"][0]
    assert sum(row["requests"] for row in own["usage"]) == 2


async def test_a_team_finds_no_trace_of_the_others(cluster):
    for key in ("blue-1", OPERATOR):
        for model in ("chat", "hush"):
            await cluster.chat(key, model=model, stream=True)
            await cluster.chat(key, model=model, id="hush-id", messages=say("POISON"))
    await cluster.chat("wrong")
    red = await cluster.overview("red-1")
    assert not [word for word in ("blue", "hush", "987654") if word in str(red)]
    assert (red["team"], red["usage"], red["errors"]) == ("red", [], [])
    (chat,) = red["models"]
    assert (chat["figures"]["first_token_p50_s"], chat["figures"]["tokens_per_s"]) == (None, 0)
    whole = await cluster.overview()
    accounts = [(row["team"], row["model"]) for row in whole["usage"]]
    assert accounts == [("", "chat"), ("", "hush"), ("blue", "chat"), ("blue", "hush")]
    assert whole["limits"]["blue"]["tokens_per_minute"] == 987654


async def test_a_team_reads_its_own_errors_and_an_operator_reads_no_quotation(cluster):
    await cluster.chat("red-1", id="hidden", model="hush")
    await cluster.chat("red-1", id="routed", model="front", messages=say("POISON"))
    red, whole = [await cluster.overview(key) for key in ("red-2", OPERATOR)]
    rows = [(row["request_id"], row["model"], row["status"]) for row in red["errors"]]
    assert rows == [("routed", "front", 503), ("hidden", "", 404)]
    assert "'hush' does not exist" in red["errors"][1]["message"]
    assert [row["message"] is None for row in whole["errors"]] == [False, True]


async def test_a_teams_refusals_are_counted_apart_from_its_errors(cluster):
    cluster.backend.finish.clear()
    first = asyncio.create_task(cluster.chat("red-1", stream=True))
    await cluster.until(running=1)
    assert (await cluster.chat("red-2", ingress=1)).status_code == 429
    cluster.backend.finish.set()
    await first
    usage = (await cluster.overview("red-1"))["usage"]
    totals = [sum(row[kind] for row in usage) for kind in ("requests", "refused", "failed")]
    assert totals == [2, 1, 0]


async def test_only_an_operator_is_told_of_a_bad_edit(cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("beamsplit.admission.teams.directory.REREAD_AFTER_S", 0.05)
    assert (await cluster.overview())["teams_problem"] is None
    (tmp_path / "teams.yaml").write_text(TEAMS + "  - {name: green, priority: high}")
    async with asyncio.timeout(60):
        while not (problem := (await cluster.overview())["teams_problem"]):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
    assert "line 5" in problem
    assert (await cluster.overview("red-1"))["teams_problem"] is None


async def test_what_a_client_chooses_is_cut_short(cluster):
    headers = {"x-api-key": OPERATOR, "x-request-id": "i" * 5000}
    await cluster.ingresses[0].get("/%ED%A0%80" + "p" * 5000, headers=headers)
    (row,) = (await cluster.overview())["errors"]
    assert (row["status"], len(str(row)) < 1000) == (404, True)


async def test_requests_and_states_go_on_while_the_store_is_down(cluster, caplog):
    cluster.store.is_down = True
    for _ in range(2):
        assert (await cluster.chat()).status_code == 200
        overview = await cluster.overview()
    assert (overview["time"], overview["models"][0]["state"]) == (None, "ready")
    assert caplog.text.count("missing some traffic") == 1
    cluster.store.is_down = False
    await cluster.chat()
    assert (await cluster.overview())["usage"][0]["requests"] == 1
