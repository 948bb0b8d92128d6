"""The flex tier at the ingress: how it is asked for and echoed, and how it waits."""

import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from beamsplit.admission import flex, ledger, link
from beamsplit.admission.messages import Terms, Totals
from beamsplit.admission.quota import Quota
from tests.inprocess import serving
from tests.scripted import say, scripted_model
from tests.servers import eventually
from tests.teams import QUEUE, SLOTS, SteeredBackend, early_keep_alives, small_queues, with_key

TEAMS = """
teams:
  - {name: live, keys: [live]}
  - {name: bulk, keys: [bulk], tier: flex}
  - {name: one, keys: [one], max_concurrent: 1}
"""
FLEX = {"service_tier": "flex"}
CALLS = 3
"""How many flex calls go on to a model with two slots."""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (teams := tmp_path_factory.mktemp("flex") / "teams.yaml").write_text(TEAMS)
    args, held_back = {"models": [scripted_model("m")], "ingress": {"teams_file": teams}}, []
    with (
        pytest.MonkeyPatch.context() as patch,
        serving(args, SteeredBackend, hang_ups=True, queue_of=small_queues(held_back)) as endpoint,
    ):
        # The engine loads on the event loop, which must not pass for an outage.
        patch.setattr(link, "ANSWER_S", 60)
        patch.setattr(ledger, "SILENT_S", 60)
        endpoint.held_back = held_back
        yield endpoint


@pytest.fixture
def pool(server):
    server.backend.reset()
    with ThreadPoolExecutor(32) as threads:
        yield threads
        server.backend.held.clear()
    assert sum(server.held_back) == 0


def ask(server, key, **fields):
    return with_key(server, key).chat(messages=say("Hi"), **fields)


@pytest.mark.parametrize(
    ("path", "body", "read", "echo"),
    [
        ("/v1/chat/completions", {"messages": say("Hi")}, lambda r: r["service_tier"], "flex"),
        ("/v1/completions", {"prompt": "Hi"}, lambda r: r["service_tier"], "flex"),
        ("/v1/responses", {"input": "SAY(Hi)END"}, lambda r: r["service_tier"], "flex"),
        (
            "/v1/messages",
            {"messages": say("Hi"), "max_tokens": 9},
            lambda r: r["usage"]["service_tier"],
            "batch",
        ),
    ],
)
@pytest.mark.parametrize(("key", "fields"), [("live", FLEX), ("bulk", {"service_tier": "auto"})])
def test_a_request_or_its_team_asks_for_flex(server, path, body, read, echo, key, fields):
    assert read(with_key(server, key).send(path, body | fields).json) == echo
    generation = server.backend.generations[-1]
    assert (generation.tier, generation.team) == ("flex", key)


def test_the_tier_is_echoed_in_chunks_and_only_when_it_matters(server):
    timed = len(server.metrics["beamsplit_time_to_first_token_seconds"])
    chunks = with_key(server, "live").client.chat.completions.create(
        model="m", messages=say("Hi"), stream=True, **FLEX
    )
    assert {chunk.service_tier for chunk in chunks} == {"flex"}
    assert len(server.metrics["beamsplit_time_to_first_token_seconds"]) == timed
    assert ask(server, "live", service_tier="priority").json["service_tier"] == "default"
    assert "service_tier" not in ask(server, "live").json


def test_flex_waits_beyond_the_queue_and_takes_no_slot_from_others(server, pool):
    server.backend.held.add("m")
    count = 2 * (SLOTS + QUEUE)
    bulk = [pool.submit(ask, server, "live", **FLEX) for _ in range(count)]
    eventually(lambda: sum(server.held_back) == count - CALLS)
    live = [pool.submit(ask, server, "live") for _ in range(SLOTS)]
    eventually(lambda: len(server.backend.asked) == CALLS + SLOTS)
    server.backend.held.clear()
    assert {answer.result().status for answer in bulk + live} == {200}


def test_the_flex_queue_is_bounded_and_one_team_cannot_fill_it(server, pool, monkeypatch):
    monkeypatch.setattr(flex, "FLEX_QUEUE", 4)
    server.backend.held.add("m")
    for count in range(1, CALLS + 3):
        pool.submit(ask, server, "bulk")
        eventually(lambda n=count: len(server.backend.asked) + sum(server.held_back) == n)
    refusal = ask(server, "bulk")
    assert (refusal.status, refusal.error["code"]) == (429, "overloaded")
    other = pool.submit(ask, server, "live", **FLEX)
    eventually(lambda: sum(server.held_back) == 3)
    server.backend.held.clear()
    assert other.result().status == 200


def test_flex_waits_for_its_teams_limit_and_leaves_the_team_its_own(server, pool):
    server.backend.held.add("m")
    bulk = [pool.submit(ask, server, "one", **FLEX) for _ in range(3)]
    eventually(lambda: server.backend.asked)
    time.sleep(0.3)
    assert len(server.backend.asked) == 1
    live = pool.submit(ask, server, "one")
    eventually(lambda: len(server.backend.asked) == 2)
    server.backend.held.clear()
    assert {answer.result().status for answer in [*bulk, live]} == {200}


def test_a_waiting_flex_stream_is_kept_alive_and_can_hang_up(server, pool):
    server.backend.held.add("m")
    for _ in range(CALLS):
        pool.submit(ask, server, "bulk")
    eventually(lambda: len(server.backend.asked) == CALLS)
    body = {"messages": say("Hi"), "stream": True}
    with (
        early_keep_alives(server),
        with_key(server, "bulk").open("/v1/chat/completions", body) as stream,
    ):
        assert stream.readline() == b": keep-alive\n"
        assert sum(server.held_back) == 1
    eventually(lambda: sum(server.held_back) == 0)


def test_flex_leaves_some_of_a_teams_tokens_for_its_other_requests():
    quota, terms = Quota(), Terms("t", tokens_per_minute=1000)
    spare = terms._replace(tier="flex", spared_tokens=250)

    def is_refused(terms, tokens):
        totals = Totals(terms, "m", "tokens_per_minute", reserved=tokens)
        return quota.check(totals, 0).retry_s is not None

    assert not is_refused(spare, 900)
    quota.spend(700, 1000, 0)
    assert (is_refused(spare, 50), is_refused(spare, 51)) == (False, True)
    assert not is_refused(terms, 300)
