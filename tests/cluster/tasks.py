"""Prints the long-lived tasks of Beamsplit's code in a running replica, as JSON.

Its arguments are the address of the cluster's head and the name of the replica's actor.
"""

import asyncio
import json
import sys
import time

import ray


def list_tasks(_actor):
    """Runs in the replica, whose tasks may be on several event loops."""
    found = {}
    # `all_tasks` lists one loop's only. Python 3.12 renamed the set behind it.
    registry = "_all_tasks" if sys.version_info < (3, 12) else "_scheduled_tasks"
    for task in list(getattr(asyncio.tasks, registry)):
        frame = None if task.done() else getattr(task.get_coro(), "cr_frame", None)
        module = frame.f_globals.get("__name__", "") if frame else ""
        if module.startswith(("beamsplit.", "deployments.")):
            found[id(task), task.get_name()] = module
    return found


if __name__ == "__main__":
    ray.init(sys.argv[1], logging_level="ERROR", log_to_driver=False)
    actor = ray.get_actor(sys.argv[2], namespace="serve")
    before = ray.get(actor.__ray_call__.remote(list_tasks))
    time.sleep(3)
    after = ray.get(actor.__ray_call__.remote(list_tasks))
    print(json.dumps({key[1]: after[key] for key in before.keys() & after.keys()}))
