"""Turns a snapshot into each deployment's state in the API's terms, and says why one is stuck."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple

from beamsplit.admission.states import ModelState, Phase
from deployments.cluster.gpus import GpuMap
from deployments.cluster.handover import find_usable_replicas, is_being_replaced, is_surging
from deployments.cluster.placement import explain_deficit, explain_unmet_need
from deployments.cluster.snapshot import Deployment, Replica, Snapshot
from deployments.internals.messages import find_cause, reports_death, reports_failed_start

SILENT = "A replica has stopped answering. Serve replaces it unless it recovers."
KILLED = "Its process died as it started. The usual cause is that the machine ran out of memory."
REPLACING = "Its settings have changed. The new replica starts when the old one has drained."
NO_SPARE = (
    "Its settings have changed, and the new replica does not fit. After spare_gpu_wait_s an old "
    "one makes way, if that would be enough."
)


class Liveness(NamedTuple):
    """What an ingress knows from its own pings, which is newer than what Serve knows."""

    is_silent: Callable[[str], bool] = lambda replica: False
    count_callable: Callable[[str], int] = lambda model: 0
    """Counts the live replicas of a model that the ingress could still call."""


def describe_states(
    snapshot: Snapshot, interfaces: Mapping[str, str], liveness: Liveness
) -> dict[str, ModelState]:
    """Returns the states of the media tier and of the models, for an ingress with `interfaces`."""
    models = {
        name: _describe_model(snapshot, name, each, liveness) for name, each in interfaces.items()
    }
    return {"media": _describe_deployment(snapshot, "media", "", liveness), **models}


def _describe_deployment(
    snapshot: Snapshot, name: str, interface: str, liveness: Liveness
) -> ModelState:
    deployment = snapshot[name]
    usable = find_usable_replicas(deployment, interface)
    running = sum(not liveness.is_silent(replica.id) for replica in usable)
    if running < len(usable):
        return ModelState("ready" if running else "starting", running, SILENT)
    is_failing = deployment.status in ("DEPLOY_FAILED", "UNHEALTHY") and not deployment.failure
    detail = (
        find_cause(deployment.message) if is_failing else _explain_shortage(snapshot, deployment)
    )
    if running:
        return ModelState("ready", running, detail)
    if deployment.status == "DEPLOY_FAILED" and not deployment.starting:
        return ModelState("failed", 0, detail)
    is_wanted = deployment.starting or (deployment.failure and deployment.target)
    is_asleep = deployment.status in ("HEALTHY", "DOWNSCALING") and not is_wanted
    return ModelState("asleep" if is_asleep else "starting", 0, detail)


def _describe_model(
    snapshot: Snapshot, name: str, interface: str, liveness: Liveness
) -> ModelState:
    deployment, note = snapshot[name], snapshot.notes.get(name)
    is_down = not find_usable_replicas(deployment, interface)
    is_dropped = is_down and deployment.has_dropped(interface)
    if is_dropped and (count := liveness.count_callable(name)):
        return ModelState("ready", count, "It is being removed.")
    state = _describe_deployment(snapshot, name, interface, liveness)
    shortage = _explain_shortage(snapshot, deployment)
    if note and is_down and shortage != REPLACING:
        state, shortage = replace(state, state="starting", detail=note), note
    phases: list[Phase] = [replica.report.phase or "loading" for replica in deployment.starting]
    failure = explain_failure(snapshot, deployment)
    if (
        deployment.failure
        and not deployment.starting
        and (deployment.target or deployment.next_try_s)
    ):
        next_try_s = math.ceil(deployment.next_try_s)
        detail = f"{failure.rstrip('.')}. It will be tried again in {next_try_s} s."
        state = replace(state, detail=state.detail if note else detail, next_try_s=next_try_s)
        if is_down and deployment.failure.is_lasting and not note:
            state = replace(state, state="failed")
    is_coming = is_being_replaced(deployment) or deployment.awaits_successor
    is_expected = bool(note) or (is_coming and not failure)
    return replace(
        state,
        phase="waiting_for_resources" if shortage else next(iter(phases), None),
        last_failure=failure or None,
        is_on_its_way=is_down and is_expected and not is_dropped,
        is_unservable=is_dropped,
        last_loss=snapshot.losses.get(name),
        **_collect_engine_facts([r for r in deployment.replicas if r.matches(interface)]),
    )


def explain_failure(snapshot: Snapshot, model: Deployment) -> str:
    """Says why the model's last start failed. It is empty if that start did not fail."""
    told = snapshot.failures.get(model.name)
    if model.failure:
        message = model.failure.message
        return told or (KILLED if reports_death(message) else find_cause(message))
    # Serve alone knows of a replica that failed before its constructor ran.
    is_unreported = reports_failed_start(model.message) and not any(
        r.report.ready_at for r in model.starting
    )
    return told or (find_cause(model.message) if is_unreported else "")


def _collect_engine_facts(replicas: list[Replica]) -> dict[str, Any]:
    reports = [replica.report for replica in replicas]
    return {
        # Replicas on different GPUs may fit different lengths, and any of them may be asked.
        "max_model_len": min(filter(None, (r.max_model_len for r in reports)), default=None),
        "failed_adapters": {name: why for r in reports for name, why in r.failed_adapters.items()},
    }


def _explain_shortage(snapshot: Snapshot, deployment: Deployment) -> str:
    """Says why a new replica has not been placed. It is empty if nothing keeps one out."""
    if not any(replica.is_pending for replica in deployment.replicas):
        return ""
    causes = [explain_unmet_need(deployment.actor, snapshot.nodes)]
    if not any(causes) and any(r.is_outdated and r.is_leaving for r in deployment.replicas):
        return REPLACING
    if deployment.gpus and not GpuMap(snapshot).find_place(deployment, snapshot.leaving):
        causes.insert(0, _explain_total_deficit(snapshot, "GPU"))
    if deployment.cpus:
        causes.append(_explain_total_deficit(snapshot, "CPU"))
    if not any(causes) and deployment.is_slow_to_place:
        causes = [f"Every node that could take it is full. {deployment.message}"]
    if any(causes) and is_surging(deployment):
        causes.insert(0, NO_SPARE)
    return " ".join(filter(None, causes))


def _explain_total_deficit(snapshot: Snapshot, resource: Literal["CPU", "GPU"]) -> str:
    wanted = [snapshot[r.deployment] for r in snapshot.replicas if r.state != "STOPPING"]
    needed = sum(each.nodes * (each.cpus if resource == "CPU" else each.gpus) for each in wanted)
    present = sum(node["Resources"].get(resource, 0) for node in snapshot.nodes)
    return explain_deficit(resource, needed, present)
