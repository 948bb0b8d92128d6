"""Each fails when an upgrade of Ray removes a private name that we use."""

import inspect
import pickletools
import re
from pathlib import Path
from unittest import mock

import pytest
from ray import serve
from ray._private import ray_constants
from ray.dashboard.modules.serve.sdk import ServeSubmissionClient
from ray.dashboard.modules.usage_stats import usage_stats_head
from ray.experimental import internal_kv
from ray.serve._private import deployment_state, router
from ray.serve._private.build_app import build_app
from ray.serve._private.client import ServeControllerClient
from ray.serve._private.deploy_utils import deploy_args_to_deployment_info, get_deploy_args
from ray.serve._private.replica import Replica, ReplicaActor
from ray.serve._private.router import AsyncioRouter
from ray.serve.config import RequestRouterConfig
from ray.serve.handle import DeploymentHandle
from ray.serve.request_router import FIFOMixin, RequestRouter

from deployments.internals import building, constants, messages, replicas, routers
from deployments.replica.options import MEDIA_ROUTER, MODEL_ROUTER
from deployments.transport.prefix_router import PrefixRouter
from deployments.transport.router import AffinityRouter
from graphs.app import build
from tests.scripted import scripted_model


def test_only_internals_imports_a_private_name_of_ray_grpc_or_uvicorn():
    private = re.compile(r"^ *(from|import) (ray|grpc|uvicorn)\b.*(\b_\w|experimental)", re.M)
    root = Path(__file__).parents[4]
    modules = [*root.glob("deployments/**/*.py"), *root.glob("graphs/**/*.py")]
    users = {path.parent for path in modules if private.search(path.read_text())}
    assert users == {root / "deployments" / "internals"}


def test_ray_keeps_the_names_of_its_processes_and_its_bootstrap_file():
    processes = (ray_constants.PROCESS_TYPE_GCS_SERVER, ray_constants.PROCESS_TYPE_RAYLET)
    assert processes == constants.HEAD_PROCESSES
    assert f"~/{constants.BOOTSTRAP_FILE}" in inspect.getsource(usage_stats_head)


def test_serves_mode_can_be_read():
    assert {type(constants.USES_GRPC), type(constants.USES_HAPROXY)} == {bool}


def test_a_handle_takes_the_option_that_avoids_grpc():
    assert (
        constants.BY_REFERENCE.keys()
        <= inspect.signature(DeploymentHandle.options).parameters.keys()
    )


@pytest.mark.parametrize("method", ["deploy_apps", "get_serve_details"])
def test_the_controllers_client_has_the_methods_that_we_call(method):
    assert callable(getattr(ServeControllerClient, method))


@pytest.mark.parametrize("verb", ["put", "get", "del", "list"])
def test_the_key_value_store_has_namespaces(verb):
    assert "namespace" in inspect.signature(getattr(internal_kv, f"_internal_kv_{verb}")).parameters


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (router.CurrentLoopRouter, "_asyncio_router"),
        (router.SingletonThreadRouter, "_asyncio_router"),
        (router.AsyncioRouter, "_metrics_manager"),
        (router.AsyncioRouter, "_request_router"),
        (router.RouterMetricsManager, "_deployment_config"),
        (router.RouterMetricsManager, "num_queued_requests"),
    ],
)
def test_a_handles_router_tells_its_load(owner, name):
    assert callable(DeploymentHandle._init_router)
    assert f"self.{name}" in inspect.getsource(owner.__init__)


def test_our_router_overrides_a_method_that_serve_calls():
    name = "_get_pending_request_matching_metadata"
    assert f"self.{name}(" in inspect.getsource(FIFOMixin) + inspect.getsource(RequestRouter)
    assert "self._pending_requests_to_fulfill" in inspect.getsource(RequestRouter)
    assert getattr(AffinityRouter, name) is getattr(routers.PerRequestRouter, name)


def test_every_call_gets_its_replica_from_the_method_that_tells_us_of_it():
    name = "_choose_replica_for_request"
    assert f".{name}(" in inspect.getsource(AsyncioRouter._route_and_send_request_once)
    assert inspect.iscoroutinefunction(getattr(RequestRouter, name))


def test_a_replica_that_its_own_request_no_longer_needs_goes_to_the_oldest_one():
    """RequestRouter's own method would leave that request waiting for good."""
    assert AffinityRouter._fulfill_next_pending_request is FIFOMixin._fulfill_next_pending_request


def as_the_controller_gets_it(version):
    deployment = building.set_version(serve.deployment(name="a")(lambda: None), version)
    bound = deployment.bind()._bound_deployment
    with mock.patch("ray.get_runtime_context"):
        arguments = get_deploy_args(
            "a", bound._replica_config, deployment_config=bound._deployment_config, version="app"
        )
    return deploy_args_to_deployment_info(**arguments, app_name="app")


def test_a_deployment_keeps_its_own_version_and_each_build_differs():
    first, second = as_the_controller_gets_it("ours"), as_the_controller_gets_it("ours")
    assert first.version == second.version == "ours"
    assert first.deployment_config != second.deployment_config


async def test_a_replica_that_is_stopped_waits_for_us_and_then_drains(monkeypatch):
    name, steps = "_drain_ongoing_requests", mock.AsyncMock()
    source = inspect.getsource(Replica._perform_graceful_shutdown)
    assert source.index(f"self.{name}(") < source.index("self._quiescing = True")
    monkeypatch.setattr(Replica, name, steps.drain)
    replicas.delay_draining(steps.wait)
    await getattr(Replica, name)("replica", 0)
    assert steps.mock_calls == [mock.call.wait(), mock.call.drain("replica", 0)]


async def test_a_drain_outlasts_the_gaps_between_queued_calls(monkeypatch):
    open_calls = iter([0, 0, 1, 1, 0, 0, 1, 0, 0, 0, "unread"])
    monkeypatch.setattr(Replica, "_drain_ongoing_requests", drain := mock.AsyncMock())
    replicas.drain_until_idle_for(2.5 * replicas.IDLE_CHECK_S)
    replica = mock.Mock(get_num_ongoing_requests=lambda: next(open_calls))
    await Replica._drain_ongoing_requests(replica, 0)
    assert (drain.mock_calls, list(open_calls)) == ([mock.call(replica, 0)], ["unread"])


async def test_we_hear_first_that_a_replica_is_told_to_stop(monkeypatch):
    name, steps = "_perform_graceful_shutdown", mock.Mock(stop=mock.AsyncMock())
    assert f"self.{name}()" in inspect.getsource(Replica.perform_graceful_shutdown)
    assert "_deployment_config.graceful_shutdown_timeout_s" in inspect.getsource(Replica)
    monkeypatch.setattr(Replica, name, steps.stop)
    replicas.call_when_told_to_stop(steps.notify)
    replica = mock.Mock(_deployment_config=mock.Mock(graceful_shutdown_timeout_s=7))
    await getattr(Replica, name)(replica)
    assert steps.mock_calls == [mock.call.notify(7), mock.call.stop(replica)]


def test_a_replica_can_be_asked_to_drain():
    assert inspect.iscoroutinefunction(ReplicaActor.perform_graceful_shutdown)
    assert constants.INGRESS_LINGERS_S > 0


def test_a_dashboard_can_be_asked_for_serves_details():
    assert callable(ServeSubmissionClient.get_serve_details)


def test_a_replicas_port_is_opened_through_the_name_that_we_replace():
    assert 'add_port_to_grpc_server(self._server, "[::]:0")' in inspect.getsource(Replica)


def test_the_ingress_is_the_first_deployment_that_serve_is_given():
    graph = build({"models": [scripted_model("one"), scripted_model("two")]})
    built = build_app(graph, name="beamsplit")
    assert [each.name for each in built.deployments] == ["ingress", "media", "one", "two"]


@pytest.mark.parametrize(
    ("config", "kind"), [(MEDIA_ROUTER, AffinityRouter), (MODEL_ROUTER, PrefixRouter)]
)
def test_a_router_travels_by_name(config, kind):
    """An old ingress that cannot unpickle a new router never hears from the controller again."""
    pickled = RequestRouterConfig(**config)._serialized_request_router_cls
    strings = [value for _, value, _ in pickletools.genops(pickled) if isinstance(value, str)]
    assert strings == [kind.__module__, kind.__name__]


@pytest.mark.parametrize("match", [messages.reports_failed_start, messages.reports_slow_placement])
def test_serve_still_writes_the_words_that_we_look_for(match):
    assert match(inspect.getsource(deployment_state))


def test_ray_tells_a_dead_actors_process():
    from ray._private.state import GlobalState, actors

    assert callable(actors)
    for key in ("State", "Pid", "StartTime"):
        assert f'"{key}"' in inspect.getsource(GlobalState._gen_actor_info)


async def test_discounted_calls_take_no_slot_and_are_still_drained(monkeypatch):
    for name in ("max_ongoing_requests", "get_num_ongoing_requests"):
        monkeypatch.setattr(Replica, name, vars(Replica)[name])
    assert "self.get_num_ongoing_requests()" in inspect.getsource(Replica._drain_ongoing_requests)
    monkeypatch.setattr(Replica, "_drain_ongoing_requests", mock.AsyncMock())
    replica = object.__new__(Replica)
    replica._deployment_config, replica._reserved_slots = mock.Mock(max_ongoing_requests=99), ()
    replica._metrics_manager = mock.Mock(get_num_ongoing_requests=lambda: 7)
    replicas.limit_this_replica(4)
    replicas.discount_calls(lambda: 5)
    assert (replica.max_ongoing_requests, replica.get_num_ongoing_requests()) == (9, 2)
    await replica._drain_ongoing_requests()
    assert replica.get_num_ongoing_requests() == 7
