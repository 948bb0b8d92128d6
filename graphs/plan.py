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


def serve_options(config: Config) -> dict[str, dict[str, Any]]:
    """Each deployment's options, with what the file overrides."""
    settings = config.settings
    built = [
        IngressReplica.options(settings),
        MediaReplica.options(settings),
        *(replica_class(model).options(settings, model) for model in settings.models),
    ]
    return {each["name"]: each | config.overrides.get(each["name"], {}) for each in built}


def plan(config: Config) -> list[Tier]:
    runs = {model.name: f"{model.source} on {model.engine}" for model in config.settings.models}
    return [
        Tier(
            name,
            runs.get(name, ""),
            options["ray_actor_options"].get("num_cpus", 1),
            options["ray_actor_options"].get("num_gpus", 0),
            options["max_ongoing_requests"],
            AutoscalingConfig(**options["autoscaling_config"] or {}),
        )
        for name, options in serve_options(config).items()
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
    return columns(rows)


def columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
