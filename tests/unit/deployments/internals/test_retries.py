"""The code that we run in Serve's controller, on Serve's own record of a deployment."""

import inspect
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
from ray import cloudpickle, serve
from ray.serve._private.application_state import ApplicationState, ApplicationStateManager
from ray.serve._private.common import DeploymentID
from ray.serve._private.deploy_utils import deploy_args_to_deployment_info, get_deploy_args
from ray.serve._private.deployment_state import DeploymentState, DeploymentStateManager

from beamsplit.errors import ConfigError
from deployments.cluster.records import FailedStart
from deployments.internals import retries
from deployments.internals.messages import spell_exception
from deployments.replica.retrying import make_pause_rule


class Controller:
    def __init__(self):
        self.now, self.stored = 0, {}
        name = DeploymentID("m", "app")
        self.state = DeploymentState(name, *(mock.MagicMock() for _ in range(4)))
        self.deployment_state_manager = SimpleNamespace(_deployment_states={name: self.state})
        self.application = ApplicationState("app", *(mock.MagicMock() for _ in range(4)), False)
        self.application_state_manager = mock.Mock(_application_states={"app": self.application})
        self.__ray_call__ = SimpleNamespace(remote=self.run)
        self.deploy("1")

    def deploy(self, version):
        made = serve.deployment(name="m")(lambda: None).bind()._bound_deployment
        with mock.patch("ray.get_runtime_context"):
            arguments = get_deploy_args(
                "m",
                made._replica_config,
                deployment_config=made._deployment_config,
                version=version,
            )
        self.state.deploy(deploy_args_to_deployment_info(**arguments, app_name="app"))

    def run(self, function):
        function(self)

    def internal_kv_get(self, key, namespace, timeout):
        return self.stored.get(key)

    def internal_kv_put(self, key, value, overwrite, namespace, timeout):
        self.stored[key] = value

    def fail_a_start(self, message="RuntimeError: out of memory"):
        """Returns the pause that follows."""
        self.state.record_replica_startup_failure(message)
        self.state.check_curr_status()
        return FailedStart.model_validate_json(self.stored[b"key"]).next_try_at - self.now

    def starts_a_replica(self):
        with mock.patch.object(self.state, "_add_upscale_replicas", return_value=["a replica"]):
            return bool(self.state.scale_deployment_replicas()[0])


@pytest.fixture
def controller(monkeypatch):
    controller = Controller()
    monkeypatch.setattr(retries, "_get_global_client", lambda: mock.Mock(_controller=controller))
    monkeypatch.setattr(retries.ray, "get", lambda *_, **__: None)
    monkeypatch.setattr(retries.internal_kv, "internal_kv_get_gcs_client", lambda: controller)
    with mock.patch.object(retries, "time", SimpleNamespace(time=lambda: controller.now)):
        retries.keep_retrying("app", "m", "key", make_pause_rule())
        yield controller


def test_serve_never_gives_up_and_waits_longer_each_time(controller):
    pauses = []
    for _ in range(25):
        pauses.append(controller.fail_a_start())
        controller.now += pauses[-1] - 1
        assert not controller.starts_a_replica()
        controller.now += 1
        assert controller.starts_a_replica()
    assert pauses == [2, 4, 8, 16, *[30] * 21]
    assert controller.state.curr_status_info.status == "UPDATING"
    controller.stored.clear()
    assert controller.fail_a_start() == 2


def test_a_fault_of_the_config_is_left_until_the_next_deploy(controller):
    assert controller.fail_a_start(f"{spell_exception(ConfigError)}no such engine") == 600
    assert not controller.starts_a_replica()
    controller.application._deployment_timestamp += 1
    assert controller.starts_a_replica()
    assert controller.fail_a_start(f"{spell_exception(ConfigError)}no such engine") == 600
    controller.deploy("2")
    assert controller.starts_a_replica()
    assert controller.fail_a_start() == 2


def test_an_ingress_is_called_failed_as_before_but_is_still_tried(controller):
    del controller.state.record_replica_startup_failure
    retries.keep_retrying("app", "m", "key", make_pause_rule(is_vital=True), is_vital=True)
    statuses = []
    for pause_s in (2, 4, 8, 16):
        assert controller.fail_a_start(f"{spell_exception(ConfigError)}no key file") == pause_s
        controller.now += pause_s
        assert controller.starts_a_replica()
        statuses.append(controller.state.curr_status_info.status)
    assert statuses == ["UPDATING", "UPDATING", "DEPLOY_FAILED", "DEPLOY_FAILED"]
    assert "no key file" in controller.state.curr_status_info.message


@pytest.mark.parametrize(("is_blocking", "status"), [(True, "DEPLOY_FAILED"), (False, "UPSCALING")])
def test_a_status_that_we_set_lasts_and_stops_no_try(controller, is_blocking, status):
    retries.set_failing_status("app", "m", "an earlier version", is_blocking)
    assert controller.state.curr_status_info.status == "UPDATING"
    retries.set_failing_status("app", "m", controller.state.target_version.version_id, is_blocking)
    controller.now += controller.fail_a_start()
    assert controller.starts_a_replica()
    assert controller.state.curr_status_info.status == status


def test_the_controller_needs_no_beamsplit_to_run_it(monkeypatch):
    client = mock.Mock(_controller=mock.Mock(__ray_call__=mock.Mock()))
    monkeypatch.setattr(retries, "_get_global_client", lambda: client)
    monkeypatch.setattr(retries.ray, "get", lambda *_, **__: None)
    retries.keep_retrying("app", "m", "key", make_pause_rule())
    retries.set_failing_status("app", "m", "1", True)
    for call in client._controller.__ray_call__.remote.call_args_list:
        pickled = cloudpickle.dumps(call.args[0])
        with mock.patch.dict("sys.modules", dict.fromkeys(ours())):
            assert callable(cloudpickle.loads(pickled))
    assert "_deployment_states" in DeploymentStateManager.__init__.__code__.co_names
    assert "self._application_states" in inspect.getsource(ApplicationStateManager.__init__)


def ours():
    return [name for name in sys.modules if name.startswith(("beamsplit", "deployments"))]
