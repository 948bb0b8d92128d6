"""How long a call waits, and what the sharing policy is told of it, in virtual time."""

import asyncio
from types import SimpleNamespace

import pytest

from beamsplit.admission.states import ModelState
from beamsplit.settings import parse_settings
from benchmarks.simulator import run_in_virtual_time
from deployments.cluster import records
from deployments.sharing.planner import merge_demands
from deployments.transport.calls import OpenCalls
from tests.scripted import scripted_model


def open_calls(gpus=0, **states):
    model = scripted_model(resources={"gpus": gpus})
    settings = parse_settings({"models": [model], "ingress": {"replica_wait_s": 3600}})
    return OpenCalls(
        settings, SimpleNamespace(application="app", replica_id="r", get_state=states.get)
    )


def test_only_the_wait_for_a_failed_deployment_ends_early():
    calls = open_calls(broken=ModelState("failed"), slow=ModelState("starting"))

    async def wait_for(name):
        async with calls.wait_for(name):
            return await asyncio.sleep(30, True)

    with pytest.raises(TimeoutError):
        run_in_virtual_time(wait_for("broken"))
    assert run_in_virtual_time(wait_for("slow"))


async def test_a_model_is_busy_while_any_ingress_calls_it():
    one, other = open_calls(), open_calls()
    with one.count("a"), other.count("a"):
        pass
    with other.count("a"):
        async with other.wait_for("a"):
            use = merge_demands([one.measure_demand(), other.measure_demand()])["a"]
    assert use.is_busy and use.is_awaited and use.last_used
    assert not merge_demands([one.measure_demand(), other.measure_demand()])["a"].is_busy


async def test_demand_is_published_through_an_outage_and_until_the_ingress_is_idle(monkeypatch):
    monkeypatch.setattr("deployments.transport.calls.PUBLISH_S", 0.001)
    monkeypatch.setattr("beamsplit.runtime.loops.RESTART_S", 0.001)
    calls, written, outages = open_calls(gpus=1), [], [ConnectionError()]

    def write_key(key, value):
        if outages:
            raise outages.pop()
        written.append((key, records.Demand.model_validate_json(value).models["a"].is_busy))

    monkeypatch.setattr(records, "write_key", write_key)
    async with asyncio.timeout(30):
        with calls.count("a"):
            while not written:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
        await calls._publishing._task
    assert written == [("app/Demand/r", True), ("app/Demand/r", False)]
