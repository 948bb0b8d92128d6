"""Changes what Serve's controller does about a deployment whose replicas fail to start.

Left alone, it tries three times in a row, gives up for good, and calls the whole application
failed. No setting of a deployment changes that, so these functions run code in the controller.
It may not have Beamsplit, so that code is in closures, which travel by value and use only Ray.
"""

import json
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import ray
from ray.experimental import internal_kv
from ray.serve._private.common import (
    DeploymentID,
    DeploymentStatus,
    DeploymentStatusInfo,
    DeploymentStatusInternalTrigger,
    DeploymentStatusTrigger,
)
from ray.serve.context import _get_global_client

from deployments.internals.kv import STORE_NAMESPACE

ANSWER_S = 5
# The end of Serve's message holds the exception.
MESSAGE_LENGTH = 4000


def keep_retrying(
    application: str,
    name: str,
    key: str,
    choose_pause: Callable[[int, str, bool], float],
    is_vital: bool = False,
) -> None:
    """Has Serve try a failed start again for ever, and record each failure under `key`.

    `choose_pause` is a closure that gives the seconds to wait, from the number of failures in a
    row, Serve's message, and whether a replica has ever started. Deleting `key` resets the number.
    Deploying again, changed or not, ends the pause. A controller that restarts forgets all this.

    A deployment that `is_vital` gets its failed status when Serve would have given up on it."""

    def patch(state: Any, owner: Any) -> None:
        if "record_replica_startup_failure" in vars(state):
            return
        store: Any = internal_kv.internal_kv_get_gcs_client()
        stored_key = key.encode()
        options = {"namespace": STORE_NAMESPACE.encode(), "timeout": ANSWER_S}
        next_tries: dict[tuple[str, float], float] = {}

        def identify_deploy() -> tuple[str, float]:
            return state.target_version.version_id, owner.deployment_timestamp

        def record_failure(message: str) -> None:
            deploy, count = identify_deploy(), 1
            with suppress(Exception):
                last = json.loads(store.internal_kv_get(stored_key, **options))
                count += last["count"] * (tuple(last["deploy"]) == deploy)
            pause_s = choose_pause(count, message, state._replica_has_started)
            next_tries[deploy] = time.time() + pause_s
            record = {
                "deploy": deploy,
                "count": count,
                "message": message[-MESSAGE_LENGTH:],
                "next_try_at": next_tries[deploy],
                "has_ever_started": state._replica_has_started,
            }
            with suppress(Exception):
                store.internal_kv_put(stored_key, json.dumps(record).encode(), True, **options)
            story = f"A replica failed to start. Retrying in {pause_s:g} s. Error:\n{message}"
            status = state._curr_status_info.update_message(story)
            if is_vital and count >= state._failed_to_start_threshold:
                failed = DeploymentStatusInternalTrigger.REPLICA_STARTUP_FAILED
                status = status.handle_transition(failed, story)
            state._curr_status_info = status

        def add_replicas(to_add: int, **keywords: Any) -> Any:
            is_paused = time.time() < next_tries.get(identify_deploy(), 0)
            return type(state)._get_upscale_replicas(state, 0 if is_paused else to_add, **keywords)

        state.record_replica_startup_failure = record_failure
        state._get_upscale_replicas = add_replicas

    _change_deployment(application, name, patch)


def set_failing_status(application: str, name: str, version: str, is_blocking: bool) -> None:
    """Shows a deployment that keeps failing as DEPLOY_FAILED, or else as merely scaling up.

    The application is RUNNING only in the second case. Serve goes on trying in both."""
    status, trigger = (
        (DeploymentStatus.DEPLOY_FAILED, DeploymentStatusTrigger.REPLICA_STARTUP_FAILED)
        if is_blocking
        else (DeploymentStatus.UPSCALING, DeploymentStatusTrigger.AUTOSCALING)
    )

    def relabel(state: Any, _: Any) -> None:
        if state.target_version.version_id == version and state._in_transition:
            message = state._curr_status_info.message
            state._curr_status_info = DeploymentStatusInfo(name, status, trigger, message)

    _change_deployment(application, name, relabel)


def _change_deployment(application: str, name: str, change: Callable[[Any, Any], None]) -> None:
    """Runs `change` on the controller's event loop, with its states of the deployment and of the
    application."""
    deployment = DeploymentID(name, application)

    def run(controller: Any) -> None:
        change(
            controller.deployment_state_manager._deployment_states[deployment],
            controller.application_state_manager._application_states[application],
        )

    client: Any = _get_global_client()
    ray.get(client._controller.__ray_call__.remote(run), timeout=ANSWER_S)
