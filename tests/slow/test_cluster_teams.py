"""Limits and fair shares hold over two ingress replicas, and when one or their ledger dies."""

import asyncio
from collections import Counter
from contextlib import ExitStack

import psutil
import pytest

from benchmarks import teams
from tests.cluster.clients import CHAT, Stream, held_open, request
from tests.servers import Endpoint, eventually

LONG = request("clock", max_tokens=8000)


@pytest.fixture(scope="module")
def cluster():
    with teams.two_ingresses(with_fallback=True) as cluster:
        cluster.wait_for("spare", 1)
        yield cluster


def as_team(cluster, key):
    return Endpoint(cluster.endpoint.url, key)


def test_a_flood_leaves_another_team_its_turn(cluster):
    quiet, flood = asyncio.run(teams.beside_a_flood(cluster.endpoint.url, "quiet", 8))
    assert {outcome.status for outcome in quiet} == {200}
    assert {outcome.status for outcome in flood} == {200, 429}
    assert cluster.count_ingresses_that_served("flood") == 2
    # In order of arrival, over a hundred of the flood's replies would end during each wait.
    for outcome in quiet:
        began = outcome.ended - teams.TICK_S * teams.REPLY_TOKENS[1] - outcome.first_token_s
        ahead = [
            o for o in flood if o.status == 200 and 0 < o.ended - began < outcome.first_token_s
        ]
        assert len(ahead) <= 2 * teams.SLOTS


def test_a_token_limit_holds_within_a_tenth(cluster):
    outcomes = asyncio.run(teams.metered(cluster.endpoint.url, 30))
    assert {outcome.status for outcome in outcomes} == {200, 429}
    assert teams.tokens_in_minute(outcomes, 0) == pytest.approx(teams.TOKEN_LIMIT, rel=0.1)
    assert cluster.count_ingresses_that_served("metered") == 2


def test_a_concurrency_limit_outlives_the_ledger_and_hang_ups_free_it(cluster):
    def statuses():
        return Counter(few.chat(**request("clock")).status for _ in range(6))

    few = as_team(cluster, "few")
    with ExitStack() as streams:
        for _ in range(3):
            streams.enter_context(few.open(CHAT, LONG | {"stream": True}))
        assert statuses() == {429: 6}
        processes = cluster.nodes[0].processes()
        (ledger,) = (p for p in processes if "ray::SharedObjects" in " ".join(p.cmdline()))
        ledger.kill()
        assert as_team(cluster, "quiet").chat(**request("clock")).status == 200
        eventually(lambda: statuses() == {429: 6}, 30)
    eventually(lambda: statuses() == {200: 6}, 30)


def test_a_route_falls_back_while_its_target_is_full_or_dead(cluster):
    def answering():
        return {quiet.chat(**request("safe")).json.get("model") for _ in range(4)}

    quiet = as_team(cluster, "quiet")
    assert answering() == {"clock"}
    with ExitStack() as streams:
        for _ in range(teams.SLOTS):
            streams.enter_context(quiet.open(CHAT, LONG | {"stream": True}))
        assert answering() == {"spare"}
    eventually(lambda: answering() == {"clock"}, 10)
    (pid,) = cluster.replicas("clock")
    psutil.Process(pid).kill()
    assert quiet.chat(**request("safe")).json.get("model") == "spare"
    cluster.wait_for("clock", 1, without={pid})
    eventually(lambda: answering() == {"clock"}, 10)


def test_requests_in_the_fair_queue_scale_the_model_up(cluster):
    """The running requests alone are under the target."""
    cluster.set_scaling("clock", 1, 2, target_ongoing_requests=2 * teams.SLOTS)
    cluster.deploy()
    with ExitStack() as requests:
        for _ in range(4 * teams.SLOTS):
            requests.enter_context(held_open(as_team(cluster, "flood"), LONG))
        cluster.wait_for("clock", 2)


def test_a_dead_ingress_gives_back_its_requests(cluster):
    few = as_team(cluster, "few")
    streams = [Stream(few, request("clock", max_tokens=6000)).wait_until_flowing() for _ in "abc"]
    assert few.chat(**request("clock")).status == 429
    for pid in cluster.replicas("ingress"):
        psutil.Process(pid).kill()
    eventually(lambda: not any(stream.is_alive() for stream in streams))
    eventually(lambda: few.chat(**request("clock")).status == 200, 120, pause_s=0.5)
