"""Says why Ray has not placed a replica."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from deployments.internals.constants import ACCELERATOR_PREFIX, ACCELERATOR_SHARE

Node = Mapping[str, Any]
"""An entry of `ray.nodes()`."""

REMEDIES = {
    "GPU": (
        "Unless an autoscaler is adding GPU nodes, add some, or remove a model, lower its "
        "min_replicas, or share a GPU with a fractional resources.gpus (see examples/one_gpu.yaml)."
    ),
    "CPU": (
        "Add nodes, or lower resources.cpus (0 is allowed) for the ingress, media or the models."
    ),
}


def explain_deficit(resource: str, needed: float, present: float) -> str:
    """Says that the cluster has too few CPUs or GPUs in all. It is empty if there are enough."""
    if needed <= present + 1e-6:
        return ""
    counts = f"the graph needs {needed:g}, has {present:g}"
    return f"Not enough {resource}s: {counts}. {REMEDIES[resource]}"


def explain_unmet_need(actor: Mapping[str, Any], nodes: Sequence[Node]) -> str:
    """Says what no node offers a replica with these `ray_actor_options`, even if empty."""
    offers = {
        f"the label {key}: {wanted}": [_selects(wanted, node["Labels"].get(key)) for node in nodes]
        for key, wanted in (actor.get("label_selector") or {}).items()
    }
    for name, amount in list_resources(actor).items():
        need = name if name.startswith(ACCELERATOR_PREFIX) else f"{name}: {amount:.15g}"
        offers[need] = [node["Resources"].get(name, 0) >= amount for node in nodes]
    if not offers or any(map(all, zip(*offers.values(), strict=True))):
        return ""
    absent = [need for need, offered in offers.items() if not any(offered)]
    needs = " or ".join(absent) or f"{' and '.join(offers)} together"
    return f"No node offers {needs}. Add one that does, or change the deployment's `resources`."


def list_resources(actor: Mapping[str, Any]) -> dict[str, float]:
    """Returns what these `ray_actor_options` ask of a node, by Ray's name for each resource."""
    asked = {
        "CPU": actor.get("num_cpus"),
        "GPU": actor.get("num_gpus"),
        "memory": actor.get("memory"),
        **(actor.get("resources") or {}),
    }
    if accelerator := actor.get("accelerator_type"):
        asked[ACCELERATOR_PREFIX + accelerator] = ACCELERATOR_SHARE
    return {name: amount for name, amount in asked.items() if amount}


def _selects(selector: str, label: str | None) -> bool:
    """A selector is `value` or `in(one, other)`, and `!` in front negates it."""
    values = re.split(r"\s*,\s*", re.sub(r"^!?(in\()?|\)$", "", selector))
    return (label in values) != selector.startswith("!")
