"""The one loop that reads the cluster, and the ready line that follows it, in virtual time."""

import asyncio
from types import SimpleNamespace
from unittest import mock

import pytest
from ray.serve.config import HTTPOptions

from beamsplit.admission.states import ModelState
from beamsplit.runtime.loops import start_loop
from beamsplit.settings import parse_settings
from benchmarks.simulator import run_in_virtual_time
from deployments.cluster import view
from deployments.cluster.listening import ReadyLine
from deployments.cluster.snapshot import NotBuilt
from deployments.cluster.states import Liveness
from deployments.internals.constants import ON_HEAD_NODE
from tests.cluster.snapshots import model, pending, replica, snapshot
from tests.scripted import scripted_model

READY = snapshot(model("m", replica(0)))


@pytest.fixture
def cluster(monkeypatch):
    async def run_here(function, *arguments):
        return function(*arguments)

    monkeypatch.setattr(view.asyncio, "to_thread", run_here)
    clock = SimpleNamespace(monotonic=lambda: asyncio.get_running_loop().time(), time=lambda: 1000)
    monkeypatch.setattr(view, "time", clock)
    settings = parse_settings({"models": [scripted_model("m")]})
    cluster = view.ClusterView("app", "r", settings, Liveness())
    cluster._reader = cluster.reader = mock.Mock(**{"read.return_value": READY})
    return cluster


def follow(cluster, story):
    async def main():
        start_loop(cluster.follow, mock.AsyncMock())
        await cluster.take_over()
        await story()

    run_in_virtual_time(main())


def test_the_controller_is_asked_once_a_second_at_most_and_less_when_all_is_quiet(cluster):
    async def count_readings(asks_a_second):
        before = cluster.reader.read.call_count
        for _ in range(30):
            for _ in range(asks_a_second):
                assert cluster.get_state("m").state == "ready"
            await asyncio.sleep(1)
        return cluster.reader.read.call_count - before

    async def story():
        await asyncio.sleep(0.5)
        assert await count_readings(0) == 10
        assert await count_readings(100) == 30
        cluster.reader.read.return_value = snapshot(model("m", replica(0), pending()))
        await asyncio.sleep(3)
        assert await count_readings(0) == 30

    follow(cluster, story)


def test_a_controller_that_fails_is_logged_and_shown_until_it_is_back(cluster, caplog):
    async def story():
        cluster.reader.read.side_effect = ConnectionError("The controller is down.")
        assert await cluster.wait_for_snapshot() is None
        await asyncio.sleep(10)
        assert cluster.get_state("m") == ModelState("starting", 0, view.NO_STATE)
        cluster.reader.read.side_effect = None
        assert await cluster.wait_for_snapshot() is READY
        assert cluster.get_state("m").state == "ready"

    follow(cluster, story)
    assert caplog.text.count("ClusterView.follow failed") == 1


def test_the_last_states_stand_while_serve_builds_a_config(cluster):
    async def story():
        cluster.reader.read.side_effect = NotBuilt
        await asyncio.sleep(60)
        assert cluster.get_state("m") == ModelState("ready", 1, view.NOT_BUILT)

    follow(cluster, story)


def test_an_old_replica_that_holds_the_only_gpu_is_dismissed(cluster):
    changing = model("m", replica(0, old=True), pending(), target=1, status="UPDATING")
    cluster.reader.read.return_value = snapshot(changing)
    follow(cluster, cluster.wait_for_snapshot)
    dismissed, report = cluster.reader.reports.write.call_args.args
    assert (dismissed, report.is_dismissed) == (changing.replicas[0].id, True)


async def test_only_the_oldest_new_ingress_prints_the_ready_line_and_only_once(capfd):
    ingress = model("ingress", replica(old=True), replica(created_at=1), replica(created_at=2))
    head = {"Resources": ON_HEAD_NODE, "NodeManagerAddress": "10.0.0.1"}
    read_states = mock.AsyncMock(return_value={"m": ModelState("ready")})
    options = HTTPOptions(host="0.0.0.0")
    lines = [ReadyLine(options, each.id, read_states, each.id) for each in ingress.replicas]
    printed = []
    for status in ("DEPLOYING", "RUNNING", "RUNNING"):
        for line in lines:
            await line.print_when_ready(snapshot(ingress, nodes=[head], status=status))
        printed.append(capfd.readouterr().out)
    expected = f"Beamsplit is ready at http://10.0.0.1:8000/v1 with: m. {ingress.replicas[1].id}\n"
    assert printed == ["", expected, ""]
