"""Runs the ranks of a replica that lie on its other nodes.

The replica is the first bundle of a placement group, and starts a follower in each of the others.
Serve sees only the replica. When it ends, Serve removes the group, which ends every follower.
"""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util import get_current_placement_group, get_node_ip_address
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.protocol import load_engine
from beamsplit.settings import ModelSettings
from deployments.cluster.placement import list_resources

# Set when the replica shuts its engine down, after which its followers are expected to end.
stopping = threading.Event()


def build_group_options(actor: dict[str, Any], nodes: int) -> dict[str, Any]:
    """Returns the Serve options that reserve what `actor` asks for, on that many nodes at once."""
    options = {
        "placement_group_bundles": [list_resources(actor)] * nodes,
        "placement_group_strategy": "STRICT_SPREAD",
    }
    if selector := actor.get("label_selector"):
        options["placement_group_bundle_label_selector"] = [selector]
    return options


class Follower:
    def locate(self) -> tuple[str, list[str]]:
        return ray.get_runtime_context().get_node_id(), list(map(str, ray.get_gpu_ids()))

    def download(self, download: Callable[[], Checkpoint]) -> None:
        self._checkpoint = download()

    def run(self, arguments: dict[str, Any]) -> None:
        """Runs this node's ranks. It returns only if they have failed."""
        load_engine(_join(self._checkpoint, arguments))


class Followers:
    """Starts a follower on each of the model's other nodes, if it has any, and has it download."""

    def __init__(self, model: ModelSettings, download: Callable[[], Checkpoint]) -> None:
        self._actors = [_start_follower(rank) for rank in range(1, model.resources.nodes)]
        self.gpus: dict[str, list[str]] = dict(ray.get([a.locate.remote() for a in self._actors]))
        """The GPUs that they hold, by node."""
        self._downloads = [actor.download.remote(download) for actor in self._actors]

    def lead(self, checkpoint: Checkpoint, on_loss: Callable[[str], object]) -> Checkpoint:
        """Starts the followers' ranks, and returns the checkpoint for this node's.

        A thread calls `on_loss` with the cause when any follower ends."""
        if not self._actors:
            return checkpoint
        # Ranks give up on each other after some minutes, and a download can take hours.
        ray.get(self._downloads)
        master_port, rpc_port = _find_free_ports(2)
        shared = {
            "nnodes": len(self._actors) + 1,
            "master_addr": get_node_ip_address(),
            "master_port": master_port,
            "data_parallel_rpc_port": rpc_port,
        }
        runs = [
            actor.run.remote(shared | {"node_rank": rank})
            for rank, actor in enumerate(self._actors, 1)
        ]
        threading.Thread(target=self._watch, args=(runs, on_loss), daemon=True).start()
        return _join(checkpoint, shared)

    def _watch(self, runs: list[Any], on_loss: Callable[[str], object]) -> None:
        (ended,), _ = ray.wait(runs)
        if stopping.is_set():
            return
        cause = "its ranks stopped"
        try:
            ray.get(ended)
        except RayTaskError as error:
            cause = f"{type(error.cause).__name__}: {error.cause}"
        except RayError:
            cause = "its process or its node died"
        on_loss(f"Node {runs.index(ended) + 2} of {len(runs) + 1} was lost: {cause}.")


def _start_follower(rank: int) -> Any:
    group: Any = get_current_placement_group()
    bundle = group.bundle_specs[rank]
    options = {
        "num_cpus": bundle.get("CPU", 0),
        "num_gpus": bundle.get("GPU", 0),
        "scheduling_strategy": PlacementGroupSchedulingStrategy(group, rank),
    }
    return ray.remote(Follower).options(**options).remote()


def _join(checkpoint: Checkpoint, arguments: dict[str, Any]) -> Checkpoint:
    """Adds the arguments with which this node's ranks find the others."""
    # vLLM would use the address that leads to the internet, which the other nodes may not reach.
    os.environ.setdefault("VLLM_HOST_IP", get_node_ip_address())
    model = checkpoint.settings
    return Checkpoint(model.model_copy(update={"engine_args": model.engine_args | arguments}))


def _find_free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        address = (get_node_ip_address(), 0)
        servers = [stack.enter_context(socket.create_server(address)) for _ in range(count)]
        return [server.getsockname()[1] for server in servers]
