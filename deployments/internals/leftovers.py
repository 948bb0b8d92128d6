"""Ends the process of an actor that Ray has killed only on paper.

A raylet asks a worker to exit, and sends SIGKILL 5 s later. But if that request fails at once, it
never sends the signal. That happens to a frozen worker to which the raylet first tried to connect
after the freeze. Ray then lists the actor as dead, and its process keeps its GPU for ever.
"""

import asyncio
from contextlib import suppress
from typing import Any

import psutil
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

# A process's start time is known only roughly.
CLOCK_SLACK_S = 2


async def end_leftover_process(replica: Any) -> bool:
    """Kills a dead replica's process, on its own node. Returns whether it was still there."""
    from ray._private.state import actors

    actor = await asyncio.to_thread(actors, replica.actor_id.hex())
    if actor.get("State") != "DEAD":
        return False
    on_its_node = NodeAffinitySchedulingStrategy(replica.node_id, soft=False)
    task = ray.remote(_kill).options(num_cpus=0, max_retries=0, scheduling_strategy=on_its_node)
    # The node itself may be gone.
    with suppress(RayError):
        return bool(await task.remote(actor["Pid"], actor["StartTime"] / 1000))
    return False


def _kill(pid: int, started_at: float) -> bool:
    with suppress(psutil.Error):
        process = psutil.Process(pid)
        # A younger process has only inherited the number.
        is_same = process.create_time() < started_at + CLOCK_SLACK_S
        if is_same and process.name().startswith("ray::"):
            process.kill()
            return True
    return False
