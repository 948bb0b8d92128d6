"""Keeps what the ingress replicas of an application share in one actor."""

import asyncio
from collections.abc import Sequence
from typing import Any

import ray
from ray.exceptions import ActorDiedError, RayError

from beamsplit.store.backend import TIMEOUT_S, StoreDown
from beamsplit.store.shared import SharedObjects
from deployments.ray_internals import ON_HEAD_NODE

START_S = 30


class SharedActor:
    """The actor starts when it is first needed.

    It is not a deployment, because a change of config replaces those. It runs on the head node,
    which is never scaled down."""

    def __init__(self, application: str) -> None:
        self._name = f"state of {application}"
        self._finding: asyncio.Task[Any] | None = None

    async def call(self, kind: type, method: str, *arguments: object) -> Any:
        try:
            try:
                return await self._try((kind, method, *arguments))
            except ActorDiedError:
                return await self._try((kind, method, *arguments))
        except (RayError, TimeoutError) as error:
            raise StoreDown(f"its actor failed with {type(error).__name__}") from None

    async def _try(self, arguments: Sequence[object]) -> Any:
        finding = self._finding = self._finding or asyncio.create_task(self._find())
        try:
            actor = await asyncio.shield(finding)
            async with asyncio.timeout(TIMEOUT_S):
                return await actor.call.remote(*arguments)
        except Exception as error:
            # An actor that is only slow is kept, so that calls do not wait for a new start.
            if self._finding is finding and (finding.exception() or isinstance(error, RayError)):
                self._finding = None
            raise

    async def _find(self) -> Any:
        actors: Any = ray.remote(SharedObjects)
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
            await actor.__ray_ready__.remote()
        return actor
