"""What a config asks of a cluster, deployment by deployment, without loading any weights."""

from dataclasses import dataclass
from typing import Any

from ray.serve.config import AutoscalingConfig

from deployments.ingress import IngressReplica
from deployments.media import MediaReplica
from graphs.app import replica_class
from graphs.config import Config


@dataclass(frozen=True)
class Tier:
    name: str
    runs: str
    cpus: float
    gpus: float
    capacity: int
    scaling: AutoscalingConfig


def plan(config: Config) -> list[Tier]:
    settings = config.settings

    def tier(options: dict[str, Any], runs: str = "") -> Tier:
        options = options | config.overrides.get(options["name"], {})
        actor = options["ray_actor_options"]
        return Tier(
            options["name"],
            runs,
            actor.get("num_cpus", 1),
            actor.get("num_gpus", 0),
            options["max_ongoing_requests"],
            AutoscalingConfig(**options["autoscaling_config"] or {}),
        )

    return [
        tier(IngressReplica.options(settings)),
        tier(MediaReplica.options(settings)),
        *(
            tier(replica_class(model).options(settings, model), f"{model.source} on {model.engine}")
            for model in settings.models
        ),
    ]


def needs(tiers: list[Tier], resource: str, bound: str = "min_replicas") -> float:
    return float(sum(getattr(tier, resource) * getattr(tier.scaling, bound) for tier in tiers))


def table(tiers: list[Tier]) -> str:
    rows = [["deployment", "replicas", "CPUs", "GPUs", "target/capacity", "runs"]]
    for tier in tiers:
        replicas = f"{tier.scaling.min_replicas}-{tier.scaling.max_replicas}"
        load = f"{tier.scaling.target_ongoing_requests:g}/{tier.capacity}"
        rows.append([tier.name, replicas, f"{tier.cpus:g}", f"{tier.gpus:g}", load, tier.runs])
    totals = [
        f"{needs(tiers, kind):g}-{needs(tiers, kind, 'max_replicas'):g}"
        for kind in ("cpus", "gpus")
    ]
    rows.append(["in all", "", *totals, "", ""])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
