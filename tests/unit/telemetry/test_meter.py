"""Usage in the store: GPU-seconds add up, and everything is counted once."""

import random
import time
from datetime import UTC, date, datetime
from types import SimpleNamespace

import pytest

from beamsplit.admission.usage import Caller, Stay, UsageRecord
from beamsplit.errors import Unavailable
from beamsplit.generation import Delta
from beamsplit.settings import StoreSettings
from beamsplit.store.backend import StoreDown
from beamsplit.store.shared import SharedObjects
from beamsplit.store.store import Store, StoreIdentity
from beamsplit.telemetry import meter as meter_module
from beamsplit.telemetry import stays
from beamsplit.telemetry.meter import GpuHolder, Meter
from deployments.cluster.records import ReplicaReport
from deployments.cluster.snapshot import Deployment, Replica, Snapshot
from deployments.cluster.view import list_gpu_holders

NOON = datetime(2027, 3, 1, 12, tzinfo=UTC).timestamp()
REPLICA = GpuHolder("r1", "m", 2, NOON)


class FlakyDisk(SharedObjects):
    loses = None

    async def call(self, kind, method, *arguments):
        if method == "commit" and self.loses == "the commit":
            raise StoreDown("it is off")
        result = await super().call(kind, method, *arguments)
        if method == "commit" and self.loses == "the answer":
            raise StoreDown("it is slow")
        return result


class Cluster:
    """Ingresses on one store, whose clock moves only in `run`."""

    def __init__(self):
        self.now, self.disk = NOON, FlakyDisk()
        self.store = Store(StoreSettings(), self.disk, StoreIdentity())
        self.meters = [self.add_ingress()]

    def add_ingress(self):
        return Meter(Store(StoreSettings(), self.disk, StoreIdentity()).usage)

    async def run(self, seconds, *holders, step_s=1):
        for _ in range(round(seconds / step_s)):
            self.now += step_s
            for meter in self.meters:
                meter.see_replicas(holders)
                await meter.write()

    def begin(self, team, replica="r1", ingress=0, model="m", tier="default", after_s=0):
        usage = UsageRecord(Caller(team=team), model=model, tier=tier, prompt_length=10)
        usage.stays.append(Stay(replica, model, self.now + after_s))
        self.meters[ingress].begin(usage)
        return usage

    def end(self, usage, ingress=0):
        usage.end(200)
        self.meters[ingress].end(usage)

    async def read(self, *columns, amount="gpu_seconds"):
        for meter in self.meters:
            await meter.close()
        totals = await self.store.usage.read(date.min, date.max, None, columns)
        return {"/".join(names): getattr(each, amount) for names, each in totals.items()}


@pytest.fixture
async def cluster(monkeypatch):
    cluster = Cluster()
    clock = SimpleNamespace(monotonic=lambda: cluster.now, time=lambda: cluster.now)
    for module in (meter_module, stays):
        monkeypatch.setattr(module, "time", clock)
    monkeypatch.setattr(time, "time", clock.time)
    monkeypatch.setattr(meter_module, "PERIOD_S", 10**6)
    return cluster


async def test_busy_time_is_shared_by_the_replies_that_ran_and_the_rest_is_idle(cluster):
    spare = GpuHolder("r2", "m", 2, NOON)
    await cluster.run(11, REPLICA, spare)
    running = [cluster.begin("a") for _ in range(3)]
    running.append(cluster.begin("b", model="lora", tier="flex"))
    await cluster.run(20, REPLICA, spare)
    for usage in running:
        cluster.end(usage)
    await cluster.run(29, REPLICA, spare)
    expected = {"a/m/default": 30, "b/lora/flex": 10, "/m/idle": 200}
    assert await cluster.read("team", "model", "tier") == pytest.approx(expected)


async def test_a_burst_shorter_than_a_report_costs_only_its_own_length(cluster):
    await cluster.run(1, REPLICA)
    burst = [cluster.begin("a") for _ in range(50)]
    cluster.now += 0.1
    for usage in burst:
        cluster.end(usage)
    await cluster.run(9, REPLICA)
    assert await cluster.read("team") == pytest.approx({"a": 0.2, "": 20}, abs=1e-3)


async def test_ingresses_that_come_and_go_count_each_second_once(cluster):
    await cluster.run(1, REPLICA)
    cluster.meters.append(cluster.add_ingress())
    await cluster.run(1, REPLICA)
    for team, ingress in [("a", 0)] * 9 + [("b", 1)]:
        cluster.begin(team, ingress=ingress)
    await cluster.run(100, REPLICA)
    seconds = await cluster.read("team")
    # The second ingress's last report comes after the first has settled that second.
    assert seconds["a"] == pytest.approx(9 * seconds["b"], rel=0.02)
    assert seconds.get("", 0) <= 4
    # Both are killed, and another starts after ten minutes.
    cluster.now += 600
    cluster.meters = [cluster.add_ingress()]
    await cluster.run(1, REPLICA)
    assert await cluster.read() == pytest.approx({"": 2 * 703})


async def test_random_traffic_and_scaling_add_up_to_the_replicas_time(cluster):
    rng, holders, held_s, running = random.Random(0), {}, 0, []
    cluster.meters.append(cluster.add_ingress())
    for step in range(150):
        if rng.random() < 0.15:
            holders[f"r{step}"] = GpuHolder(f"r{step}", "m", rng.choice([0.5, 4]), cluster.now)
        elif holders and rng.random() < 0.1:
            held_s += holders.pop(rng.choice(list(holders))).gpus / 2
        if holders and rng.random() < 0.6:
            ingress = rng.randrange(2)
            running.append(
                (cluster.begin("ab"[ingress], rng.choice(list(holders)), ingress), ingress)
            )
        if running and rng.random() < 0.6:
            cluster.end(*running.pop(0))
        held_s += sum(holder.gpus for holder in holders.values())
        await cluster.run(1, *holders.values())
    seconds = await cluster.read("team")
    assert sum(seconds.values()) == pytest.approx(held_s) and min(seconds.values()) > 0


async def test_waiting_for_a_gpu_is_free_and_midnight_divides_the_time(cluster):
    cluster.now += 12 * 3600 - 100
    await cluster.run(60, REPLICA._replace(is_placed=False), step_s=2)
    await cluster.run(70, REPLICA, step_s=7)
    assert await cluster.read("day") == pytest.approx({"2027-03-01": 73, "2027-03-02": 60})


async def test_the_time_that_a_server_was_stopped_for_is_not_counted(cluster):
    await cluster.run(10, REPLICA)
    await cluster.meters[0].close()
    cluster.now += 3600
    cluster.meters = [cluster.add_ingress()]
    await cluster.run(10, GpuHolder("new", "m", 2, cluster.now))
    assert await cluster.read() == pytest.approx({"": 40})


@pytest.mark.parametrize("lost", ["the commit", "the answer"])
async def test_usage_is_counted_once_through_an_outage(cluster, lost):
    cluster.disk.loses = lost
    for _ in range(3):
        cluster.end(cluster.begin("a"))
        with pytest.raises(Unavailable):
            await cluster.run(10, REPLICA, step_s=10)
    cluster.disk.loses = None
    assert await cluster.read(amount="prompt_tokens") == {"": 30}
    assert await cluster.read() == pytest.approx({"": 60})


async def test_a_day_is_kept_for_400_days(cluster):
    cluster.end(cluster.begin("a"))
    await cluster.run(10, REPLICA)
    for days, left in ((400, {"": 1}), (1, {})):
        await cluster.meters[0].close()
        cluster.meters, cluster.now = [cluster.add_ingress()], cluster.now + days * 24 * 3600
        await cluster.store.sweep()
        assert await cluster.read(amount="requests") == left
    assert await cluster.store.table._rows.scan("", "~", 9, False) == []


async def test_a_reply_on_hold_uses_no_gpu(cluster):
    async def write(generation, sink, on_taken):
        cluster.now += 100
        on_taken("r1", 100)
        for delta in (Delta(is_held=True), Delta(is_held=True), Delta(is_held=False), Delta("a")):
            cluster.now += 1
            sink(delta)

    usage, seen = UsageRecord(Caller(), model="m"), []
    await stays.time_reply(write, usage, None, seen.append)
    assert [(stay.start - NOON, stay.stop - NOON) for stay in usage.stays] == [
        (100, 101),
        (103, 104),
    ]
    assert (len(seen), usage.replicas) == (4, ["r1"])


def test_a_replica_holds_the_gpus_of_all_its_nodes_and_of_its_own_config():
    old = Replica("old", "m", node="n", is_outdated=True, report=ReplicaReport(gpus={"0": 1}))
    deployments = [
        Deployment("m", [old, Replica("new", "m", "STARTING")], actor={"num_gpus": 4}, nodes=2),
        Deployment("cpu", [Replica("c", "cpu", node="n")]),
    ]
    assert list(list_gpu_holders(Snapshot({each.name: each for each in deployments}))) == [
        GpuHolder("old", "m", 2, 0),
        GpuHolder("new", "m", 8, 0, is_placed=False),
    ]
