"""Keeps what the ingress replicas of an application share in two actors on the head node.

They are not deployments, because a change of config replaces those. An actor runs the code that it
started with, so what an upgrade does to each differs:

- The store's actor has the head node's disk, and every version of the code uses it.
- Everything else is in an actor for each version of the code, and starts empty after an upgrade.
"""

import asyncio
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError, RayTaskError

from beamsplit.store.backend import StoreDown, allow_seconds
from beamsplit.store.backends.disk import HeadDisk
from beamsplit.store.memory import MemoryBackend
from beamsplit.store.shared import SharedObjects
from deployments.cluster.snapshot import Snapshot
from deployments.cluster.versions import hash_code
from deployments.internals.constants import ON_HEAD_NODE

NAMESPACE = "beamsplit"
START_S = 30


class SharedActors:
    def __init__(self, application: str, replica_id: str) -> None:
        self._replica_id = replica_id
        self._prefix = f"counts of {application}"
        self._disk = NamedActor(f"store of {application}", HeadDisk)
        self._versioned = NamedActor(f"{self._prefix}@{hash_code()}", SharedObjects)
        self._has_stopped_others = False

    async def call(self, kind: type, method: str, *arguments: object) -> Any:
        if kind is HeadDisk:
            return await self._disk.call(method, *arguments)
        return await self._versioned.call("call", kind, method, *arguments)

    async def stop_other_versions(self, snapshot: Snapshot) -> None:
        """Ends the actors of other versions of the code, once their last ingress has gone."""
        ingresses = {replica.id: replica.is_outdated for replica in snapshot["ingress"].replicas}
        if self._replica_id in ingresses and not (
            self._has_stopped_others or any(ingresses.values())
        ):
            await asyncio.to_thread(self._kill_other_versions)
            self._has_stopped_others = True

    def _kill_other_versions(self) -> None:
        listed: Any = ray.util.list_named_actors(all_namespaces=True)
        for name in (each["name"] for each in listed if each["namespace"] == NAMESPACE):
            if name.rpartition("@")[0] == self._prefix and name != self._versioned.name:
                with suppress(ValueError):  # Another ingress was quicker.
                    ray.kill(ray.get_actor(name, NAMESPACE))


class ActorVersion1:
    """The responses in release 7f6a518's actor, which a cluster has if it was upgraded in place."""

    def __init__(self, application: str) -> None:
        self._name = f"state of {application}"

    async def get(self, keys: Sequence[str], fields: Sequence[str]) -> list[dict[str, bytes]]:
        return await self._call("get", keys, fields) or [{} for _ in keys]

    async def delete(self, key: str) -> None:
        await self._call("delete", key)

    async def _call(self, *arguments: object) -> Any:
        try:
            async with asyncio.timeout(START_S):
                actor: Any = await asyncio.to_thread(ray.get_actor, self._name, NAMESPACE)
                return await actor.call.remote(MemoryBackend, *arguments)
        except (ValueError, ActorDiedError):
            return None
        except (RayError, TimeoutError) as error:
            raise StoreDown(f"the earlier release's actor gave {type(error).__name__}") from None


class NamedActor:
    """One object of a class on the head node, which is never scaled down. A call starts it."""

    def __init__(self, name: str, kind: type) -> None:
        self.name, self._kind = name, kind
        self._finding: asyncio.Task[Any] | None = None

    async def call(self, method: str, *arguments: object) -> Any:
        try:
            try:
                return await self._try(method, arguments)
            except ActorDiedError:
                return await self._try(method, arguments)
        except (RayError, TimeoutError) as error:
            if isinstance(error, RayTaskError) and isinstance(error.cause, StoreDown):
                raise error.cause from None
            raise StoreDown(f"its actor failed with {type(error).__name__}") from None

    async def _try(self, method: str, arguments: Sequence[object]) -> Any:
        finding = self._finding = self._finding or asyncio.create_task(self._find())
        try:
            actor = await asyncio.shield(finding)
            async with asyncio.timeout(allow_seconds(*arguments)):
                return await getattr(actor, method).remote(*arguments)
        except Exception as error:
            # An actor that is only slow is kept, so that calls do not wait for a new start.
            if self._finding is finding and (finding.exception() or isinstance(error, RayError)):
                self._finding = None
            raise

    async def _find(self) -> Any:
        actors: Any = ray.remote(self._kind)
        named = actors.options(
            name=self.name,
            namespace=NAMESPACE,
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            resources=ON_HEAD_NODE,
        )
        async with asyncio.timeout(START_S):
            actor = await asyncio.to_thread(named.remote)
            await actor.__ray_ready__.remote()
        return actor
