"""Keeps each record as a hash in Redis."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager

from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.client import Pipeline
from redis.exceptions import RedisError

from beamsplit.settings.tiers import PASSWORD_VARIABLE
from beamsplit.store.backend import TIMEOUT_S, Record, StoreDown


class RedisBackend:
    """Keeps records in Redis.

    It connects when it is first used, so an ingress starts while Redis is down."""

    def __init__(self, url: str) -> None:
        pool = BlockingConnectionPool.from_url(url, password=os.environ.get(PASSWORD_VARIABLE))
        self._redis = Redis(connection_pool=pool)

    async def put(self, key: str, record: Record, ttl_s: float, max_bytes: int) -> None:
        """Redis bounds the total itself, by its `maxmemory`."""
        async with self._batch_commands(atomic=True) as commands:
            commands.hset(key, mapping=dict(record.items()))
            commands.pexpire(key, math.ceil(ttl_s * 1000))
            await commands.execute()

    async def get(self, keys: Sequence[str], fields: Sequence[str]) -> list[Record]:
        async with self._batch_commands() as commands:
            for key in keys:
                commands.hmget(key, list(fields))
            rows = await commands.execute()
        return [{f: v for f, v in zip(fields, row, strict=True) if v is not None} for row in rows]

    async def delete(self, key: str) -> None:
        async with self._batch_commands() as commands:
            commands.unlink(key)
            await commands.execute()

    @asynccontextmanager
    async def _batch_commands(self, atomic: bool = False) -> AsyncIterator[Pipeline]:
        try:
            async with asyncio.timeout(TIMEOUT_S), self._redis.pipeline(atomic) as commands:
                yield commands
        except TimeoutError:
            raise StoreDown(f"Redis did not answer in {TIMEOUT_S} s") from None
        except (RedisError, OSError) as error:
            # redis-py puts the failed command, and so the record, before Redis's own words.
            reason = str(error).rpartition("caused error: ")[2]
            raise StoreDown(f"Redis failed with {type(error).__name__}: {reason}") from None
