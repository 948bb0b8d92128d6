"""Snapshots of clusters that do not exist, for the logic that reads them."""

import itertools

from deployments.cluster.records import ReplicaReport
from deployments.cluster.snapshot import Deployment, Replica, Snapshot
from deployments.cluster.states import Liveness, describe_states

_numbers = itertools.count()


def node(name="n", gpus=1, accelerator=None):
    kinds = {f"accelerator_type:{accelerator}": 1} if accelerator else {}
    return {"NodeID": name, "Resources": {"CPU": 8, "GPU": gpus, **kinds}, "Labels": {}}


def replica(*on, state="RUNNING", node="n", old=False, ready_at=0.1, created_at=0, **report):
    """`on` are the ids of its GPUs."""
    return on, state, node, old, created_at, {"ready_at": ready_at, **report}


def pending(created_at=0):
    return replica(state="STARTING", node=None, ready_at=None, created_at=created_at)


def model(name, *replicas, gpus=1, accelerator=None, **fields):
    made = [
        Replica(
            f"{name}-{next(_numbers)}",
            name,
            state,
            node,
            created_at,
            old,
            ReplicaReport(gpus={str(gpu): min(gpus, 1) for gpu in on}, **report),
        )
        for on, state, node, old, created_at, report in replicas
    ]
    fields.setdefault("target", sum(each.state != "STOPPING" for each in made))
    actor = {"num_gpus": gpus, "accelerator_type": accelerator}
    return Deployment(name, made, actor=actor, **fields)


def snapshot(*deployments, nodes=None, **fields):
    return Snapshot(
        {each.name: each for each in deployments}, [node()] if nodes is None else nodes, **fields
    )


def describe_state(cluster, name, interface, **liveness):
    return describe_states(cluster, {name: interface}, Liveness(**liveness))[name]
