"""Keeps stored responses in one actor, which every ingress replica of an application shares."""

import asyncio
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from beamsplit.store.backend import TIMEOUT_S, Record, StoreDown
from beamsplit.store.memory import MemoryBackend
from deployments.ray_internals import ON_HEAD_NODE

START_S = 30


class ActorBackend:
    """The actor starts when it is first needed, so a server that only chats has no such process.

    It is not a deployment, because a change of config replaces those. It runs on the head node,
    which is never scaled down."""

    def __init__(self, application: str) -> None:
        self._name = f"responses of {application}"
        self._finding: asyncio.Task[Any] | None = None

    async def put(self, key: str, record: Record, ttl_s: float, max_bytes: int) -> None:
        await self._call("put", key, record, ttl_s, max_bytes)

    async def get(self, keys: Sequence[str], fields: Sequence[str]) -> list[Record]:
        records: list[Record] = await self._call("get", keys, fields)
        return records

    async def delete(self, key: str) -> None:
        await self._call("delete", key)

    async def _call(self, method: str, *arguments: object) -> Any:
        try:
            try:
                return await self._try(method, arguments)
            except ActorDiedError:
                return await self._try(method, arguments)
        except (RayError, TimeoutError) as error:
            raise StoreDown(f"its actor failed with {type(error).__name__}") from None

    async def _try(self, method: str, arguments: Sequence[object]) -> Any:
        finding = self._finding = self._finding or asyncio.create_task(self._find())
        try:
            actor = await asyncio.shield(finding)
            async with asyncio.timeout(TIMEOUT_S):
                return await getattr(actor, method).remote(*arguments)
        except Exception as error:
            # An actor that is only slow is kept, so that calls do not wait for a new start.
            if self._finding is finding and (finding.exception() or isinstance(error, RayError)):
                self._finding = None
            raise

    async def _find(self) -> Any:
        actors: Any = ray.remote(MemoryBackend)
        named = actors.options(
            name=self._name,
            namespace="beamsplit",
            get_if_exists=True,
            lifetime="detached",
            num_cpus=0,
            resources=ON_HEAD_NODE,
        )
        async with asyncio.timeout(START_S):
            actor = await asyncio.to_thread(named.remote)
            await actor.get.remote((), ())
        return actor
