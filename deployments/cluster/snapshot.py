"""One reading of the application: Serve's account of each deployment, and each replica's own."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import ray

from beamsplit.settings import ModelSettings
from deployments.cluster.placement import Node
from deployments.cluster.records import (
    POLICY,
    FailedStart,
    LastFailure,
    LastHandover,
    LastLoss,
    Records,
    ReplicaReport,
    WaitNotes,
)
from deployments.internals.controller import read_application_details
from deployments.internals.messages import reports_slow_placement

# The policy repeats its notes while they hold, so older ones are from a policy that has gone.
NOTES_LAST_S = 15


@dataclass(frozen=True)
class Replica:
    id: str
    deployment: str
    state: str = "RUNNING"
    node: str | None = None
    """None until its process has started."""
    created_at: float = 0
    is_outdated: bool = False
    report: ReplicaReport = field(default_factory=ReplicaReport)

    @property
    def is_leaving(self) -> bool:
        return self.state == "STOPPING" or self.report.is_dismissed

    @property
    def is_serving(self) -> bool:
        return self.state not in ("STARTING", "STOPPING") and not self.report.is_dismissed

    @property
    def is_pending(self) -> bool:
        return self.state == "STARTING" and self.node is None

    def matches(self, interface: str) -> bool:
        return self.report.interface in (interface, None)


@dataclass(frozen=True)
class Deployment:
    name: str
    replicas: Sequence[Replica] = ()
    target: int = 0
    min_replicas: int = 0
    actor: Mapping[str, Any] = field(default_factory=dict)
    """The `ray_actor_options` of a new replica."""
    interface: str | None = None
    """That of a new replica, if this is a model."""
    status: str = "HEALTHY"
    message: str = ""
    is_removed: bool = False
    """Serve no longer lists a removed deployment, although its replicas may still be draining."""
    has_had_replicas: bool = False
    has_lost_new_replica: bool = False
    drain_s: float = 0
    nodes: int = 1
    """How many nodes a replica spans. It has the resources in `actor` on each."""
    version: str = ""
    is_deploying: bool = False
    """Whether its status is that of a new config, which keeps the application from RUNNING."""
    failure: FailedStart | None = None
    """Its last start, if that failed."""
    next_try_s: float = 0
    """How long Serve still waits before it tries that again."""
    awaits_successor: bool = False
    """Whether a replica has lately handed its replies over, and none has started since."""

    @property
    def gpus(self) -> float:
        return self.actor.get("num_gpus") or 0

    @property
    def cpus(self) -> float:
        return self.actor.get("num_cpus") or 0

    @property
    def starting(self) -> list[Replica]:
        return [replica for replica in self.replicas if replica.state == "STARTING"]

    @property
    def is_slow_to_place(self) -> bool:
        return reports_slow_placement(self.message)

    def has_dropped(self, interface: str) -> bool:
        """Whether the config has moved on, so that no new replica will have `interface`."""
        return self.is_removed or self.interface not in (interface, None)


@dataclass(frozen=True)
class Snapshot:
    deployments: Mapping[str, Deployment]
    nodes: Sequence[Node] = ()
    status: str = "RUNNING"
    route_prefix: str = ""
    notes: Mapping[str, str] = field(default_factory=dict)
    """Why each model that waits for a shared GPU does so."""
    failures: Mapping[str, str] = field(default_factory=dict)
    """Why each model's last start failed, in its replica's words."""
    losses: Mapping[str, str] = field(default_factory=dict)
    """When and why a replica of each model last exited by itself."""

    @property
    def is_settled(self) -> bool:
        """Whether nothing is being updated, started or stopped."""
        return self.status == "RUNNING" and all(r.state == "RUNNING" for r in self.replicas)

    @property
    def models(self) -> list[Deployment]:
        return [each for name, each in self.deployments.items() if name not in ("ingress", "media")]

    @property
    def replicas(self) -> list[Replica]:
        return [replica for each in self.deployments.values() for replica in each.replicas]

    @property
    def leaving(self) -> set[str]:
        """The ids of the replicas that are on their way out."""
        return {replica.id for replica in self.replicas if replica.is_leaving}

    def __getitem__(self, name: str) -> Deployment:
        return self.deployments.get(name) or Deployment(name, is_removed=True)


class NotBuilt(Exception):
    """Serve lists no deployments while it builds a config, or after it has failed to."""


class SnapshotReader:
    def __init__(self, application: str, models: Sequence[ModelSettings] = ()) -> None:
        """A snapshot has the `failures` only of `models`, since those depend on the settings."""
        self._application = application
        self.reports = Records(application, ReplicaReport)
        self._notes = Records(application, WaitNotes)
        self._failed_starts = Records(application, FailedStart)
        self._handovers = Records(application, LastHandover)
        self._losses = Records(application, LastLoss)
        self._failures = {model.name: LastFailure(application, model) for model in models}

    def read(self) -> Snapshot:
        """Asks Serve's controller and the head node. This blocks."""
        application = read_application_details(self._application)
        if not (details := application["deployments"]):
            raise NotBuilt
        models = (each for name, each in details.items() if name not in ("ingress", "media"))
        reports = self.reports.read(r["replica_id"] for each in models for r in each["replicas"])
        notes = self._notes.get(POLICY) or WaitNotes()
        deployments = [_parse_deployment(each, reports) for each in details.values()]
        deployed_at = application.get("last_deployed_time_s", 0)
        return Snapshot(
            {each.name: self._add_history(each, deployed_at) for each in deployments},
            [node for node in ray.nodes() if node["Alive"]],
            application["status"],
            application["route_prefix"] or "",
            notes.notes if time.time() < notes.written_at + NOTES_LAST_S else {},
            {name: failure.read() for name, failure in self._failures.items()},
            {name: loss.story for name in self._failures if (loss := self._losses.get(name))},
        )

    def _add_history(self, deployment: Deployment, deployed_at: float) -> Deployment:
        # The status would not do: Serve calls a deployment healthy while it moves off a node.
        if (
            0
            < deployment.target
            <= sum(r.is_serving and not r.is_outdated for r in deployment.replicas)
        ):
            return deployment
        failure, now = self._failed_starts.get(deployment.name), time.time()
        if failure and failure.deploy == (deployment.version, deployed_at):
            next_try_s = max(0, failure.next_try_at - now)
            deployment = replace(deployment, failure=failure, next_try_s=next_try_s)
        if deployment.target and (handover := self._handovers.get(deployment.name)):
            deployment = replace(
                deployment, awaits_successor=now < handover.since + deployment.drain_s
            )
        return deployment


def _parse_deployment(
    details: Mapping[str, Any], reports: Mapping[str, ReplicaReport]
) -> Deployment:
    config, version = details["deployment_config"], details["target_version"]
    replicas = [
        Replica(
            replica["replica_id"],
            details["name"],
            replica["state"],
            replica.get("node_id"),
            replica["start_time_s"],
            replica.get("version") != version,
            reports.get(replica["replica_id"]) or ReplicaReport(),
        )
        for replica in details["replicas"]
    ]
    dead = details.get("recent_dead_replicas", [])
    # A rollback returns to a version whose earlier replicas are among the dead, and did not fail.
    replaced = [*dead, *(r for r in details["replicas"] if r.get("version") != version)]
    latest = max(replaced, key=lambda replica: replica["start_time_s"], default=None)
    target, scaling = details["target_num_replicas"], config.get("autoscaling_config")
    facts = config["request_router_config"].get("request_router_kwargs", {})
    return Deployment(
        details["name"],
        replicas,
        target,
        scaling["min_replicas"] if scaling else target,
        config["ray_actor_options"],
        facts.get("interface"),
        details["status"],
        details["message"],
        has_had_replicas=bool(dead),
        has_lost_new_replica=latest is not None and latest.get("version") == version,
        drain_s=config["graceful_shutdown_timeout_s"],
        nodes=facts.get("nodes", 1),
        version=version,
        is_deploying=details["status"] in ("UPDATING", "DEPLOY_FAILED")
        or details["status_trigger"] == "CONFIG_UPDATE_STARTED",
    )
