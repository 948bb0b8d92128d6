"""The application's autoscaling policy: each deployment's own, within what the GPUs allow."""

import inspect
import logging
import math
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ray.serve.config import AutoscalingContext, AutoscalingPolicy

from deployments.cluster.records import POLICY, Demand, Records, Use, WaitNotes
from deployments.cluster.snapshot import NotBuilt, SnapshotReader
from deployments.internals.autoscaler import hide_requests, skip_downscale_delays
from deployments.sharing.planner import Planner, SharingPlan, Timing, merge_demands

logger = logging.getLogger("ray.serve")

SHARING_POLICY = "deployments.sharing.policy:GpuSharingPolicy"
PLAN_S = 0.5
QUIET_PLAN_S = 10

Id = TypeVar("Id")
Decision = tuple[float, dict[str, Any]]


class GpuSharingPolicy:
    """Serve's controller calls this in each of its loops. Planning blocks, so it has a thread."""

    def __init__(self, **timing: float) -> None:
        self._planner = Planner(Timing(**timing))
        self._policies: dict[tuple[str, AutoscalingPolicy], Callable[..., Decision]] = {}
        self._thread = ThreadPoolExecutor(1, "gpu-sharing")
        self._readers: tuple[SnapshotReader, Records[Demand]] | None = None
        self._planning: Future[None] | None = None
        self._planned_at = -math.inf
        self._plan = self._no_plan_yet = SharingPlan()

    def __call__(
        self, contexts: dict[Id, AutoscalingContext]
    ) -> tuple[dict[Id, float], dict[Id, dict[str, Any]]]:
        self._keep_planning(list(contexts.values()))
        plan = self._plan
        decisions = {key: self._decide(context, plan) for key, context in contexts.items()}
        return (
            {key: replicas for key, (replicas, _) in decisions.items()},
            {key: state for key, (_, state) in decisions.items()},
        )

    def _decide(self, context: AutoscalingContext, plan: SharingPlan) -> Decision:
        name, target = context.deployment_name, context.target_num_replicas
        wanted, state = self._load_own_policy(context)(context)
        # An update makes a new policy, while Serve's averages still hold the earlier requests.
        is_asleep = plan is self._no_plan_yet or name in plan.asleep
        limit = 0 if is_asleep and not target else plan.limits.get(name)
        if limit is None:
            return wanted, state
        if max(limit, context.capacity_adjusted_min_replicas) < target:
            logger.info("%r is giving up replicas, for a model that waits for a GPU.", name)
            skip_downscale_delays(context)
            wanted = limit
        if not context.current_num_replicas:
            hide_requests(context)
        return min(wanted, limit), state

    def _load_own_policy(self, context: AutoscalingContext) -> Callable[..., Decision]:
        """Returns the deployment's own policy, which Serve ignores when the application has one."""
        assert context.config
        policy = context.config.policy
        if (key := (context.deployment_name, policy)) not in self._policies:
            found: Any = policy.get_policy()
            is_class = inspect.isclass(found)
            self._policies[key] = found(**policy.policy_kwargs) if is_class else found
        return self._policies[key]

    def _keep_planning(self, contexts: list[AutoscalingContext]) -> None:
        if not contexts or (self._planning and not self._planning.done()):
            return
        elapsed_s = time.monotonic() - self._planned_at
        if elapsed_s < PLAN_S:
            return
        down = [context for context in contexts if not context.current_num_replicas]
        # Serve's count stays up for this long after the last request.
        asked = {
            context.deployment_name: config.look_back_period_s + 2 * config.metrics_interval_s
            for context in down
            if context.total_num_requests and (config := context.config)
        }
        is_urgent = asked or self._plan.limits or any(c.target_num_replicas for c in down)
        if is_urgent or self._plan.notes or elapsed_s >= QUIET_PLAN_S:
            self._planned_at = time.monotonic()
            self._planning = self._thread.submit(self._replan, str(contexts[0].app_name), asked)

    def _replan(self, application: str, asked: dict[str, float]) -> None:
        last = self._plan
        try:
            self._plan = plan = self._make_plan(application, asked)
            if plan.notes or last.notes:
                notes = WaitNotes(notes=plan.notes, written_at=time.time())
                Records(application, WaitNotes).write(POLICY, notes)
        except NotBuilt:
            return
        except Exception:
            # Without a plan, each deployment scales as it would with no sharing.
            self._plan = SharingPlan()
            logger.exception("GPUs cannot be shared out.")

    def _make_plan(self, application: str, asked: dict[str, float]) -> SharingPlan:
        self._readers = self._readers or (SnapshotReader(application), Records(application, Demand))
        reader, demands = self._readers
        snapshot, now = reader.read(), time.time()
        uses = merge_demands(demands.read(r.id for r in snapshot["ingress"].replicas).values())
        for name, memory_s in asked.items():
            # No ingress explains these requests, so they are new, or came through another handle.
            use = uses.setdefault(name, Use())
            use.is_awaited |= not use.is_busy and now - use.last_used > memory_s
        return self._planner.plan(snapshot, uses, now)
