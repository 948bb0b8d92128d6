"""One reading of the application: Serve's account of each deployment, and each replica's own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import ray

from deployments.monitoring.placement import Node
from deployments.monitoring.reports import Records, Report
from deployments.ray_internals import deployment_details


@dataclass(frozen=True)
class Replica:
    id: str
    deployment: str
    state: str = "RUNNING"
    node: str | None = None
    """None until its process has started."""
    created_at: float = 0
    is_outdated: bool = False
    report: Report = field(default_factory=Report)

    @property
    def is_leaving(self) -> bool:
        return self.state == "STOPPING" or self.report.is_dismissed

    @property
    def is_serving(self) -> bool:
        return self.state not in ("STARTING", "STOPPING") and not self.report.is_dismissed

    @property
    def is_pending(self) -> bool:
        return self.state == "STARTING" and self.node is None

    def speaks(self, interface: str) -> bool:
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
    """Serve then tells nothing of it, although its replicas may still be draining."""
    has_had_replicas: bool = False
    has_lost_new_replica: bool = False
    drain_s: float = 0

    @property
    def gpus(self) -> float:
        return self.actor.get("num_gpus") or 0

    @property
    def is_slow_to_place(self) -> bool:
        return "to be scheduled" in self.message

    def has_left(self, interface: str) -> bool:
        """Whether the config has moved on, so that no new replica will speak `interface`."""
        return self.is_removed or self.interface not in (interface, None)


@dataclass(frozen=True)
class Survey:
    deployments: Mapping[str, Deployment]
    nodes: Sequence[Node] = ()

    @property
    def replicas(self) -> list[Replica]:
        return [replica for each in self.deployments.values() for replica in each.replicas]

    def __getitem__(self, name: str) -> Deployment:
        return self.deployments.get(name) or Deployment(name, is_removed=True)


class NotBuilt(Exception):
    """Serve lists no deployments while it builds a config, or after it has failed to."""


class Surveyor:
    def __init__(self, application: str) -> None:
        self.application = application
        self.reports = Records(application, Report)

    def read(self) -> Survey:
        """This blocks."""
        if not (details := deployment_details(self.application)):
            raise NotBuilt
        models = (each for name, each in details.items() if name not in ("ingress", "media"))
        reports = self.reports.read(r["replica_id"] for each in models for r in each["replicas"])
        deployments = {name: _deployment(each, reports) for name, each in details.items()}
        return Survey(deployments, [node for node in ray.nodes() if node["Alive"]])


def _deployment(details: Mapping[str, Any], reports: Mapping[str, Report]) -> Deployment:
    config, version = details["deployment_config"], details["target_version"]
    replicas = [
        Replica(
            replica["replica_id"],
            details["name"],
            replica["state"],
            replica.get("node_id"),
            replica["start_time_s"],
            replica.get("version") != version,
            reports.get(replica["replica_id"]) or Report(),
        )
        for replica in details["replicas"]
    ]
    dead = details.get("recent_dead_replicas", [])
    # A rollback returns to a version whose earlier replicas are among the dead, and did not fail.
    replaced = [*dead, *(r for r in details["replicas"] if r.get("version") != version)]
    latest = max(replaced, key=lambda replica: replica["start_time_s"], default=None)
    target, scaling = details["target_num_replicas"], config.get("autoscaling_config")
    return Deployment(
        details["name"],
        replicas,
        target,
        scaling["min_replicas"] if scaling else target,
        config["ray_actor_options"],
        config["request_router_config"].get("request_router_kwargs", {}).get("interface"),
        details["status"],
        details["message"],
        has_had_replicas=bool(dead),
        has_lost_new_replica=latest is not None and latest.get("version") == version,
        drain_s=config["graceful_shutdown_timeout_s"],
    )
