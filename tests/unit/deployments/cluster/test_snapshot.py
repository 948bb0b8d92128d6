"""A snapshot reads Serve's details as its controller writes them for our graph."""

import time
from unittest import mock

import pytest
from ray.serve._private.build_app import build_app
from ray.serve._private.deploy_utils import deploy_args_to_deployment_info, get_deploy_args
from ray.serve.schema import DeploymentDetails, _deployment_info_to_schema

from beamsplit.settings import parse_settings
from deployments.cluster import records, snapshot
from deployments.cluster.versions import hash_interface
from deployments.internals import controller
from graphs.app import build
from tests.scripted import scripted_model

SETTINGS = parse_settings({"models": [scripted_model(resources={"gpus": 0.5})]})
REPLICA = {"replica_id": "r", "state": "RUNNING", "start_time_s": 1, "node_id": "n", "version": "1"}


def application(deployments):
    return {"deployments": deployments, "status": "DEPLOYING", "route_prefix": "/"}


def details(deployment, **fields):
    with mock.patch("ray.get_runtime_context"):
        arguments = get_deploy_args(
            deployment.name,
            deployment._replica_config,
            deployment_config=deployment._deployment_config,
        )
    info = deploy_args_to_deployment_info(**arguments, app_name="app")
    made = DeploymentDetails(
        name=deployment.name,
        status="UPDATING",
        status_trigger="CONFIG_UPDATE_STARTED",
        message="",
        deployment_config=_deployment_info_to_schema(deployment.name, info),
        target_num_replicas=1,
        required_resources={},
        target_version="2",
        replicas=[REPLICA],
        **fields,
    )
    return made.model_dump(exclude_unset=True)


def test_a_snapshot_joins_serves_details_to_the_reports_and_keeps_those_during_a_build(monkeypatch):
    stored = {"app/Report/r": records.ReplicaReport(gpus={"0": 0.5}).model_dump_json()}
    listed = {each.name: details(each) for each in build_app(build(SETTINGS), name="a").deployments}
    monkeypatch.setattr(records, "read_key", stored.get)
    monkeypatch.setattr(records, "delete_key", stored.pop)
    monkeypatch.setattr(snapshot, "read_application_details", lambda _: application(listed))
    monkeypatch.setattr(snapshot.ray, "nodes", list)
    reader = snapshot.SnapshotReader("app")
    model = reader.read()["scripted"]
    assert (model.gpus, model.min_replicas, model.drain_s) == (0.5, 1, 600)
    assert model.interface == hash_interface(SETTINGS.models[0])
    (replica,) = model.replicas
    assert replica.is_outdated and replica.is_serving and replica.report.gpus == {"0": 0.5}
    listed.clear()
    with pytest.raises(snapshot.NotBuilt):
        reader.read()
    assert stored


@pytest.mark.parametrize(
    ("state", "age_s", "awaits"),
    [("STARTING", 1, True), ("STARTING", 601, False), ("RUNNING", 1, False)],
)
def test_a_model_that_serve_calls_healthy_may_await_a_successor(monkeypatch, state, age_s, awaits):
    handover = records.LastHandover(since=time.time() - age_s).model_dump_json()
    listed = details(build_app(build(SETTINGS), name="a").deployments[-1])
    listed |= {"status": "HEALTHY", "replicas": [REPLICA | {"state": state, "version": "2"}]}
    monkeypatch.setattr(records, "read_key", {"app/LastHandover/scripted": handover}.get)
    monkeypatch.setattr(
        snapshot, "read_application_details", lambda _: application({"scripted": listed})
    )
    monkeypatch.setattr(snapshot.ray, "nodes", list)
    assert snapshot.SnapshotReader("app").read()["scripted"].awaits_successor == awaits


@pytest.mark.parametrize(("started_at", "has_failed"), [(0, False), (2, True)])
def test_a_rollback_is_not_taken_for_a_failed_update(started_at, has_failed):
    dead = REPLICA | {"state": "STOPPED", "version": "2", "start_time_s": started_at}
    listed = details(
        build_app(build(SETTINGS), name="a").deployments[0], recent_dead_replicas=[dead]
    )
    assert snapshot._parse_deployment(listed, {}).has_lost_new_replica == has_failed


def test_a_snapshot_leaves_cloudpickles_registry_alone(monkeypatch):
    """The sharing policy surveys from a thread of the controller, which uses the registry too."""
    listed = {each.name: details(each) for each in build_app(build(SETTINGS), name="a").deployments}
    client = mock.Mock()
    client.get_serve_details.return_value = {"applications": {"app": application(listed)}}
    monkeypatch.setattr(controller, "_get_client", lambda: client)
    monkeypatch.setattr(records, "read_key", {}.get)
    monkeypatch.setattr(snapshot.ray, "nodes", list)
    with mock.patch("ray.cloudpickle.register_pickle_by_value") as register:
        assert snapshot.SnapshotReader("app").read().deployments.keys() == listed.keys()
    register.assert_not_called()
