"""The application's policy, as Serve's controller loads and wraps it."""

import pytest
from ray.serve.autoscaling_policy import _apply_app_level_autoscaling_config
from ray.serve.config import AutoscalingConfig, AutoscalingContext, AutoscalingPolicy

from beamsplit.errors import ConfigError
from deployments.autoscaling import POLICY
from deployments.sharing.planner import SharingPlan
from deployments.sharing.policy import SHARING_POLICY
from graphs.config import parse_config, read_yaml
from tests.servers import ROOT


def decide(plan, replicas, requests, target=None, queued=0, **scaling):
    config = AutoscalingConfig(
        **{"upscale_delay_s": 0, "downscale_delay_s": 600} | scaling,
        min_replicas=0,
        max_replicas=9,
        target_ongoing_requests=10,
    )
    context = AutoscalingContext(
        **dict.fromkeys(["deployment_id", "app_name", "running_replicas", "current_time"]),
        **dict.fromkeys(["last_scale_up_time", "last_scale_down_time", "raw_metrics"]),
        deployment_name="a",
        current_num_replicas=replicas,
        target_num_replicas=replicas if target is None else target,
        total_num_requests=lambda: requests,
        total_queued_requests=0,
        aggregated_metrics={"queued_tokens": {0: queued}},
        capacity_adjusted_min_replicas=0,
        capacity_adjusted_max_replicas=9,
        policy_state={},
        config=config,
    )
    policy = AutoscalingPolicy(policy_function=SHARING_POLICY).get_policy()()
    policy._plan, policy._keep_planning = plan or policy._plan, lambda contexts: None
    return _apply_app_level_autoscaling_config(policy)({"a": context})[0]["a"]


def test_each_deployment_keeps_its_own_policy_and_delays():
    engine_load = {"policy_function": POLICY, "policy_kwargs": {"target_queued_tokens": 100}}
    assert decide(SharingPlan(), 1, 25) == 3
    assert decide(SharingPlan(), 1, 8, queued=400) == 1
    assert decide(SharingPlan(), 1, 8, queued=400, policy=engine_load) == 4
    assert decide(SharingPlan(), 1, 0) == decide(SharingPlan(), 0, 1) == 1


def test_an_eviction_waits_for_no_delay_and_no_factor():
    assert decide(SharingPlan({"a": 0}), 1, 5, downscale_to_zero_delay_s=600) == 0
    assert decide(SharingPlan({"a": 1}), 4, 50, downscaling_factor=0.1) == 1


def test_a_limit_stops_growth_and_hurries_nothing():
    assert decide(SharingPlan({"a": 2}), 2, 50) == decide(SharingPlan({"a": 2}), 2, 0) == 2


def test_requests_wake_no_model_that_must_wait():
    assert decide(SharingPlan({"a": 0}), 0, 5) == decide(SharingPlan({"a": 0}), 0, 5, target=1) == 0
    assert decide(SharingPlan(asleep={"a"}), 0, 5) == 0
    assert decide(SharingPlan(asleep={"a"}), 0, 0, target=1) == 1


def test_the_requests_from_before_an_update_wake_no_model_until_there_is_a_plan():
    assert decide(None, 0, 0.76) == 0
    assert decide(None, 1, 25) == 3


def example_with(policy):
    document = read_yaml(ROOT / "examples" / "shared_gpu.yaml")
    document["applications"][0]["autoscaling_policy"] = policy
    return parse_config(document)


def test_models_that_sleep_without_the_policy_get_advice():
    (advice,) = example_with(None).give_advice()
    assert SHARING_POLICY in advice
    assert not list(example_with({"policy_function": SHARING_POLICY}).give_advice())


@pytest.mark.parametrize(
    ("policy", "words"),
    [
        (SHARING_POLICY, "autoscaling_policy must be a mapping"),
        ({"policy_function": SHARING_POLICY + "s"}, "cannot be imported"),
        ({"policy_function": POLICY}, "is for one deployment"),
        ({"policy_function": SHARING_POLICY, "policy_kwargs": {"turn": 1}}, "mean 'turn_s'"),
        ({"policy_function": SHARING_POLICY, "policy_kwargs": {"turn_s": 0}}, "than 0"),
    ],
)
def test_a_mistake_in_the_policy_is_named(policy, words):
    with pytest.raises(ConfigError, match=words):
        example_with(policy)
