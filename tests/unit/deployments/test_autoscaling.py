"""The policy as Serve's controller loads and wraps it, the replica's means, and `check`."""

import asyncio
from types import SimpleNamespace

import pytest
from ray.serve.autoscaling_policy import _apply_autoscaling_config
from ray.serve.config import AutoscalingConfig, AutoscalingContext

from beamsplit.engines.protocol import EngineLoad
from beamsplit.errors import ConfigError
from deployments.autoscaling import POLICY
from deployments.replica import load_average
from deployments.replica.load_average import LoadAverage
from graphs.config import parse_config, read_yaml
from tests.servers import ROOT

TARGETS = {"target_queued_tokens": 1000, "target_kv_cache_usage": 0.5}


def decide(replicas, requests, queued=(), kv=(), slots=(), share=None, **scaling):
    targets = TARGETS | {"target_slot_usage": share}
    config = AutoscalingConfig(
        **{"upscale_delay_s": 0, "downscale_delay_s": 0} | scaling,
        min_replicas=0,
        max_replicas=20,
        target_ongoing_requests=10,
        policy={"policy_function": POLICY, "policy_kwargs": targets},
    )
    loads = {"queued_tokens": queued, "kv_cache_usage": kv, "slots": slots}
    context = AutoscalingContext(
        **dict.fromkeys(["deployment_id", "deployment_name", "app_name", "running_replicas"]),
        **dict.fromkeys(["last_scale_up_time", "last_scale_down_time", "current_time"]),
        current_num_replicas=replicas,
        target_num_replicas=replicas,
        total_num_requests=requests,
        total_queued_requests=0,
        aggregated_metrics={name: dict(enumerate(each)) for name, each in loads.items() if each},
        raw_metrics={},
        capacity_adjusted_min_replicas=0,
        capacity_adjusted_max_replicas=20,
        policy_state={},
        config=config,
    )
    policy = config.policy.get_policy()(**config.policy.policy_kwargs)
    return _apply_autoscaling_config(policy)(context)[0]


def test_an_engine_that_reports_no_load_scales_on_requests():
    assert [decide(2, requests) for requests in (1, 20, 21, 55)] == [1, 2, 3, 6]


def test_the_measure_that_needs_the_most_replicas_decides():
    assert decide(2, 8, queued=[2500, 1000], kv=[0.1, 0.1]) == 4
    assert decide(2, 8, queued=[10, 0], kv=[0.9, 0.4]) == 3
    assert decide(2, 48, queued=[2500, 1000], kv=[0.9, 0.4]) == 5


def test_a_new_replica_that_has_reported_nothing_brings_no_more():
    assert decide(1, 8, queued=[1900]) == decide(2, 8, queued=[1900]) == 2


def test_one_huge_prompt_needs_one_replica():
    assert decide(1, 1, queued=[100_000], kv=[0.99]) == 1


def test_it_sleeps_whatever_the_engine_last_said_and_wakes_at_once():
    assert decide(1, 0, queued=[5], kv=[0.3]) == 0
    assert decide(0, 0) == 0
    assert decide(0, 1, upscale_delay_s=60) == 1


def test_the_delays_still_hold():
    assert decide(1, 8, queued=[5000], upscale_delay_s=60) == 1
    assert decide(4, 1, queued=[0] * 4, downscale_delay_s=60) == 4


async def test_a_replica_reports_the_mean_since_it_was_last_asked(monkeypatch):
    monkeypatch.setattr(load_average, "SAMPLE_S", 0)
    engine = SimpleNamespace(load=EngineLoad(900, 0.75))
    average, silent = LoadAverage(engine), LoadAverage(object())
    await asyncio.sleep(0)
    engine.load = EngineLoad()
    await asyncio.sleep(0)
    await asyncio.sleep(0)
    assert average.take() == {"queued_tokens": 300, "kv_cache_usage": 0.25}
    await asyncio.sleep(0)
    assert average.take() == {"queued_tokens": 0, "kv_cache_usage": 0}
    assert silent.take() == {}
    average.read_cache_demand = lambda: 2.5
    await asyncio.sleep(0)
    assert average.take()["kv_cache_usage"] == 2.5


def shipped_with(policy):
    document = read_yaml(ROOT / "serve_config.yaml")
    scaling = document["applications"][0]["deployments"][2]["autoscaling_config"]
    del scaling["policy"]
    scaling |= {"target_ongoing_requests": 76} | ({"policy": policy} if policy else {})
    return parse_config(document)


def test_a_config_without_the_policy_passes_with_advice():
    config = shipped_with(None)
    assert list(config.find_traps()) == []
    (advice,) = config.give_advice()
    assert "'text'" in advice and POLICY in advice


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        (POLICY, "policy must be a mapping"),
        ({"policy_kwargs": TARGETS}, "has policy_function"),
        ({"function": POLICY}, "unknown key 'function'"),
        ({"policy_function": POLICY + "s"}, "cannot be imported"),
        ({"policy_function": "no.such:Policy"}, "cannot be imported"),
        ({"policy_function": "EngineLoadPolicy"}, "cannot be imported"),
        ({"policy_function": POLICY, "policy_kwargs": {"queued_tokens": 1}}, "did you mean"),
        ({"policy_function": POLICY, "policy_kwargs": {"target_kv_cache_usage": 80}}, "got 80"),
        ({"policy_function": POLICY, "policy_kwargs": {"target_queued_tokens": 0}}, "than 0"),
    ],
)
def test_a_mistake_in_the_policy_is_named(policy, words):
    with pytest.raises(ConfigError, match=words):
        shipped_with(policy)


def test_a_share_of_the_engines_slots_takes_the_place_of_the_request_target():
    assert [decide(1, 600, slots=[n], share=0.6) for n in (1024, 256, 64)] == [1, 4, 16]
    assert decide(2, 8, queued=[2500, 1000], slots=[256, 256], share=0.6) == 4


def test_with_no_slots_reported_it_wakes_and_then_waits():
    assert decide(0, 1, share=0.6) == decide(1, 600, share=0.6) == 1
    assert decide(1, 0, slots=[256], share=0.6) == 0


def test_two_targets_for_requests_are_a_trap():
    config = shipped_with({"policy_function": POLICY, "policy_kwargs": {"target_slot_usage": 0.5}})
    (trap,) = config.find_traps()
    assert "takes the place of target_ongoing_requests" in trap
