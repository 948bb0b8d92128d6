"""What a config asks of a cluster, deployment by deployment, without loading any weights."""

from dataclasses import dataclass
from typing import Any

from ray.serve.config import AutoscalingConfig

from deployments.ingress import IngressReplica
from deployments.media import MediaReplica
from deployments.replica.options import TARGET_LOAD, choose_target
from deployments.transport.slots import ENGINE_CHOOSES
from graphs.app import choose_replica_class, read_checkpoints
from graphs.config import Config, read_slot_usage


@dataclass(frozen=True)
class Tier:
    name: str
    runs: str
    cpus: float
    gpus: float
    capacity: int
    scaling: AutoscalingConfig


def build_serve_options(config: Config) -> dict[str, dict[str, Any]]:
    """Returns each deployment's options, with what the file overrides."""
    settings = config.settings
    checkpoints = read_checkpoints(settings)
    built = [
        IngressReplica.options(settings),
        MediaReplica.options(settings),
        *(
            choose_replica_class(m, checkpoints[m.name]).options(settings, m)
            for m in settings.models
        ),
    ]
    return {each["name"]: each | config.overrides.get(each["name"], {}) for each in built}


def plan(config: Config) -> list[Tier]:
    runs = {model.name: f"{model.source} on {model.engine}" for model in config.settings.models}
    return [
        Tier(
            name,
            runs.get(name, ""),
            options["ray_actor_options"].get("num_cpus", 1) * _count_nodes(options),
            options["ray_actor_options"].get("num_gpus", 0) * _count_nodes(options),
            options["max_ongoing_requests"],
            AutoscalingConfig(**options["autoscaling_config"] or {}),
        )
        for name, options in build_serve_options(config).items()
    ]


def _count_nodes(options: dict[str, Any]) -> int:
    return len(options.get("placement_group_bundles") or [{}])


def sum_needs(tiers: list[Tier], resource: str, bound: str = "min_replicas") -> float:
    return float(sum(getattr(tier, resource) * getattr(tier.scaling, bound) for tier in tiers))


def write_table(tiers: list[Tier]) -> str:
    rows = [["deployment", "replicas", "CPUs", "GPUs", "target/capacity", "runs"]]
    for tier in tiers:
        replicas = f"{tier.scaling.min_replicas}-{tier.scaling.max_replicas}"
        load = _describe_load(tier)
        rows.append([tier.name, replicas, f"{tier.cpus:g}", f"{tier.gpus:g}", load, tier.runs])
    totals = [
        f"{sum_needs(tiers, kind):g}-{sum_needs(tiers, kind, 'max_replicas'):g}"
        for kind in ("cpus", "gpus")
    ]
    rows.append(["in all", "", *totals, "", ""])
    return align_columns(rows)


def _describe_load(tier: Tier) -> str:
    """Describes a deployment's target, and how many requests one replica takes."""
    target = tier.scaling.get_target_ongoing_requests()
    share = read_slot_usage(tier.scaling.model_dump())
    is_open = tier.capacity == ENGINE_CHOOSES
    if is_open and target == choose_target(ENGINE_CHOOSES):
        share = share or TARGET_LOAD
    return f"{f'{share:.0%}' if share else f'{target:g}'}/{'auto' if is_open else tier.capacity}"


def align_columns(rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
