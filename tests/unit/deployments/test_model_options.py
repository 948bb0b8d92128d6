"""What a model asks of Serve and Ray, and how its slots follow its engine's own number."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from ray.serve._private.config import DeploymentConfig

from beamsplit.settings import parse_settings
from deployments.transport.queues import read_queue
from deployments.vision import LlavaModel


def options_of(**model):
    settings = parse_settings({"models": [{"name": "m", "source": "org/model", **model}]})
    return LlavaModel.options(settings, settings.models[0])


def queue_with(options, *slots):
    """Its length, and the model's slots, while replicas with these slots are running."""
    limits = {key: options[key] for key in ("max_ongoing_requests", "max_queued_requests")}
    replicas = {n: SimpleNamespace(max_ongoing_requests=each) for n, each in enumerate(slots)}
    router = SimpleNamespace(
        _metrics_manager=Mock(_deployment_config=DeploymentConfig(**limits)),
        _request_router=SimpleNamespace(curr_replicas=replicas),
    )
    handle = Mock(_init_router=lambda: SimpleNamespace(_asyncio_router=router))
    queue = read_queue({"m": handle}, "m")
    return queue.limit, queue.slots


def test_the_queue_follows_the_slots_that_each_engine_chose():
    assert queue_with(options_of(), 1024, 256) == (4096, 1280)
    assert queue_with(options_of(), 4) == (64, 4)
    assert queue_with(options_of()) == (1024, 256)


def test_a_stated_queue_is_kept():
    assert queue_with(options_of() | {"max_queued_requests": 5}, 1024) == (5, 1024)


def test_max_num_seqs_is_for_each_data_parallel_rank():
    options = options_of(engine_args={"max_num_seqs": 100, "data_parallel_size": 8})
    assert queue_with(options) == (3200, 800)
    assert options["autoscaling_config"]["target_ongoing_requests"] == 480


@pytest.mark.parametrize(
    ("model", "cpus"),
    [
        ({}, 1),
        ({"engine_args": {"tensor_parallel_size": 8}}, 10),
        ({"engine_args": {"tensor_parallel_size": 2, "data_parallel_size": 2}}, 6),
        ({"engine_args": {"tensor_parallel_size": 8}, "resources": {"cpus": 1}}, 1),
    ],
)
def test_a_sharded_model_reserves_cpus_for_its_ranks_unless_told(model, cpus):
    assert options_of(**model)["ray_actor_options"]["num_cpus"] == cpus


def test_ray_sets_the_threads_of_every_engine_but_vllm_on_a_gpu():
    assert "runtime_env" in options_of()["ray_actor_options"]
    for model in ({"resources": {"gpus": 0}}, {"engine": "transformers", "resources": {"gpus": 1}}):
        assert "runtime_env" not in options_of(**model)["ray_actor_options"]
