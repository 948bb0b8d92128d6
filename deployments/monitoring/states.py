"""Puts a deployment's state in the API's terms, and says why one is stuck."""

import re
from collections import Counter
from dataclasses import replace
from typing import Any

from ray.serve.schema import DeploymentStatusOverview

from beamsplit.pipeline.backend import ModelState, Phase
from deployments.monitoring.gpus import GpuMap
from deployments.monitoring.placement import gpu_shortage, unmet_need
from deployments.monitoring.survey import Deployment, Replica, Survey
from deployments.transport.liveness import is_silent
from deployments.updates.handover import is_surging, usable_replicas

SILENT = "A replica has stopped answering. Serve replaces it unless it recovers."
REPLACING = "Its settings have changed. The new replica starts when the old one has drained."
NO_SPARE = (
    "Its settings have changed, and the new replica has no room. After spare_gpu_wait_s an old "
    "one makes way, if that would be enough."
)


def cause(message: str) -> str:
    """The exception at the end of the traceback that Serve reports."""
    plain = re.sub(r"\x1b\[[\d;]*m", "", message)
    found = re.findall(r"^(?:\w+\.)*(\w*(?:Error|Exception|Outage)): (.+)$", plain, re.MULTILINE)
    if not found:
        return plain.strip()[-500:]
    kind, text = found[-1]
    return str(text) if kind == "ConfigError" else f"{kind}: {text}"


def model_state(overview: DeploymentStatusOverview, shortage: str = "") -> ModelState:
    counts = overview.replica_states
    running = _count(overview, "RUNNING", "PENDING_MIGRATION")
    failing = overview.status in ("DEPLOY_FAILED", "UNHEALTHY")
    detail = cause(overview.message) if failing else shortage if "STARTING" in counts else ""
    if running:
        return ModelState("ready", running, detail)
    if overview.status == "DEPLOY_FAILED":
        return ModelState("failed", 0, detail)
    asleep = overview.status in ("HEALTHY", "DOWNSCALING") and "STARTING" not in counts
    return ModelState("asleep" if asleep else "starting", 0, detail)


def _count(overview: DeploymentStatusOverview, *states: str) -> int:
    return sum(count for state, count in overview.replica_states.items() if state in states)


def state_of(survey: Survey, name: str, interface: str = "", turn: str = "") -> ModelState:
    """As an ingress that speaks `interface` sees it. `turn` is why it waits for a shared GPU."""
    deployment = survey[name]
    usable = usable_replicas(deployment, interface)
    answering = [replica for replica in usable if not is_silent(replica.id)]
    starting = [replica for replica in deployment.replicas if replica.state == "STARTING"]
    shortage = _shortage(survey, deployment) if any(r.is_pending for r in starting) else ""
    counts = +Counter(RUNNING=len(answering), STARTING=len(starting))
    fields: Any = (deployment.status, None, counts, deployment.message)
    state = model_state(DeploymentStatusOverview(*fields), shortage)
    if len(answering) < len(usable):
        state = replace(state, state="ready" if state.replicas else "starting", detail=SILENT)
    if not interface:
        return state
    if turn and not usable and shortage != REPLACING:
        state, shortage = replace(state, state="starting", detail=turn), turn
    phases: list[Phase] = [replica.report.phase or "loading" for replica in starting]
    has_crashed = "failed to start" in deployment.message
    return replace(
        state,
        phase="waiting_for_resources" if shortage else next(iter(phases), None),
        # A replica that is killed reports nothing, so only Serve knows of that failure.
        last_failure=cause(deployment.message) if has_crashed else None,
        **_engine_facts([r for r in deployment.replicas if r.speaks(interface)]),
    )


def _engine_facts(replicas: list[Replica]) -> dict[str, Any]:
    reports = [replica.report for replica in replicas]
    return {
        # Replicas on different GPUs may fit different lengths, and any of them may be asked.
        "max_model_len": min(filter(None, (r.max_model_len for r in reports)), default=None),
        "failed_adapters": {name: why for r in reports for name, why in r.failed_adapters.items()},
    }


def _shortage(survey: Survey, deployment: Deployment) -> str:
    """Empty for a replica that has a place, and whose process is still on its way."""
    causes = [unmet_need(deployment.actor, survey.nodes)]
    if not any(causes) and any(r.is_outdated and r.is_leaving for r in deployment.replicas):
        return REPLACING
    leaving = {replica.id for replica in survey.replicas if replica.is_leaving}
    if deployment.gpus and not GpuMap(survey).room_for(deployment, leaving):
        needed = sum(survey[r.deployment].gpus for r in survey.replicas if r.state != "STOPPING")
        present = sum(node["Resources"].get("GPU", 0) for node in survey.nodes)
        causes.insert(0, gpu_shortage(needed, present))
    if not any(causes) and deployment.is_slow_to_place:
        causes = [f"Every node that could take it is full. {deployment.message}"]
    if any(causes) and is_surging(deployment):
        causes.insert(0, NO_SPARE)
    return " ".join(filter(None, causes))
