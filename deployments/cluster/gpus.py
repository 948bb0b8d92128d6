"""Which replica holds how much of each GPU, and so where another would fit."""

import math
from collections.abc import Collection

from deployments.cluster.placement import explain_unmet_need
from deployments.cluster.snapshot import Deployment, Snapshot

ROUNDING = 1e-6


Place = dict[str, list[str]]
"""The GPUs of one replica, by node."""


class GpuMap:
    """Fits replicas as Ray does: a fraction in one GPU, or the same whole number on each node."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._nodes = {node["NodeID"]: node for node in snapshot.nodes}
        self._shares: dict[str, dict[str, dict[str, float]]] = {node: {} for node in self._nodes}
        """By node, then GPU, then holder."""
        for replica in snapshot.replicas:
            held = {
                node: dict.fromkeys(ids, 1.0) for node, ids in replica.report.follower_gpus.items()
            }
            for node, shares in (held | {replica.node or "": replica.report.gpus}).items():
                for gpu, share in shares.items() if node in self._shares else ():
                    self._shares[node].setdefault(gpu, {})[replica.id] = share
        for node, gpus in self._shares.items():
            unused = int(self._nodes[node]["Resources"].get("GPU", 0)) - len(gpus)
            gpus |= {f"unused {number}": {} for number in range(unused)}

    def suits(self, node: str | None, deployment: Deployment) -> bool:
        return node in self._nodes and not explain_unmet_need(deployment.actor, [self._nodes[node]])

    def find_place(self, deployment: Deployment, without: Collection[str] = ()) -> Place | None:
        """Returns where one more replica fits, if the holders in `without` have gone."""
        count, share = math.ceil(deployment.gpus), min(deployment.gpus, 1)
        place: Place = {}
        for node, gpus in self._shares.items():
            used = {
                gpu: sum(held for holder, held in holders.items() if holder not in without)
                for gpu, holders in gpus.items()
            }
            # Prefer a GPU that is free now to one whose holder has yet to leave.
            fitting = sorted(
                (gpu for gpu in gpus if used[gpu] + share <= 1 + ROUNDING),
                key=lambda gpu: sum(gpus[gpu].values()) - used[gpu],
            )
            if len(fitting) >= count and self.suits(node, deployment):
                place[node] = fitting[:count]
            if len(place) == deployment.nodes:
                return place
        return None

    def find_holders(self, place: Place) -> set[str]:
        return {holder for holders in self._list_shares(place) for holder in holders}

    def reserve(self, place: Place, deployment: Deployment) -> None:
        for holders in self._list_shares(place):
            holders[f"for {deployment.name}"] = min(deployment.gpus, 1)

    def _list_shares(self, place: Place) -> list[dict[str, float]]:
        return [self._shares[node][gpu] for node, gpus in place.items() for gpu in gpus]

    def fill(self) -> None:
        """Marks every free share as held by a job outside the application."""
        for gpus in self._shares.values():
            for holders in gpus.values():
                holders["others"] = 0
                holders["others"] = 1 - sum(holders.values())
