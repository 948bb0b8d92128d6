"""Keeps each row as a string in Redis, and all their keys in a sorted set."""

import asyncio
import math
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from typing import Any
from urllib.parse import quote

from redis.asyncio import BlockingConnectionPool, Redis
from redis.exceptions import RedisError, ResponseError

from beamsplit.settings.tiers import PASSWORD_VARIABLE
from beamsplit.store.backend import READ_BYTES, StoreDown, allow_seconds

# The share of Redis's maxmemory that rows may fill. The rest is for its own overhead.
USABLE_SHARE = 0.6
# An empty Redis takes about this much. With a lower limit it is out of order, and says so itself.
LEAST_BYTES = 2**20

GET = """
local values, size = {}, 0
for i, key in ipairs(KEYS) do
    values[i] = redis.call('GET', key)
    size = size + (values[i] and #values[i] or 0)
    if size >= tonumber(ARGV[1]) then break end
end
return values
"""
# The first key is the sorted set. Each other key has a step and a value, with the checks first.
COMMIT = """
for i = 2, #KEYS do
    local key, step, value = KEYS[i], ARGV[2 * i - 3], ARGV[2 * i - 2]
    if step == 'absent' then
        if redis.call('EXISTS', key) == 1 then return 0 end
    elseif step == 'equal' then
        if redis.call('GET', key) ~= value then return 0 end
    elseif step == 'at least' then
        if tonumber(redis.call('GET', key) or 0) < tonumber(value) then return 0 end
    elseif step == 'remove' or (step == 'add' and redis.call('INCRBY', key, value) == 0) then
        redis.call('UNLINK', key)
        redis.call('ZREM', KEYS[1], key)
    else
        if step == 'put' then redis.call('SET', key, value) end
        redis.call('ZADD', KEYS[1], 0, key)
    end
end
return 1
"""


class RedisRows:
    """It connects when it is first used, so an ingress starts while Redis is down."""

    def __init__(self, url: str, application: str) -> None:
        pool = BlockingConnectionPool.from_url(url, password=os.environ.get(PASSWORD_VARIABLE))
        self._redis: Any = Redis(connection_pool=pool)
        self._prefix = f"beamsplit/{quote(application, safe='')}/"
        self._index = f"{self._prefix}keys"
        self._get, self._commit = map(self._redis.register_script, (GET, COMMIT))

    async def get(self, keys: Sequence[str]) -> list[bytes | None]:
        async with _report_faults():
            return list(await self._get([self._prefix + key for key in keys], [READ_BYTES]))

    async def scan(self, after: str, before: str, limit: int, is_reversed: bool) -> list[str]:
        low, high = f"({self._prefix}{after}", f"({self._prefix}{before}"
        async with _report_faults():
            if is_reversed:
                keys = await self._redis.zrevrangebylex(self._index, high, low, 0, limit)
            else:
                keys = await self._redis.zrangebylex(self._index, low, high, 0, limit)
        return [key.decode().removeprefix(self._prefix) for key in keys]

    async def commit(
        self,
        expect: Mapping[str, bytes | None],
        at_least: Mapping[str, int],
        put: Mapping[str, bytes | None],
        add: Mapping[str, int],
    ) -> bool:
        steps: list[tuple[str, str, bytes | int | None]] = [
            *(
                (key, "absent" if value is None else "equal", value)
                for key, value in expect.items()
            ),
            *((key, "at least", least) for key, least in at_least.items()),
            # A full Redis lets a script finish if its first write is a removal.
            *((key, "remove", None) for key, value in put.items() if value is None),
            *((key, "put", value) for key, value in put.items() if value is not None),
            *((key, "add", amount) for key, amount in add.items()),
        ]
        keys = [self._index, *(self._prefix + key for key, _, _ in steps)]
        arguments = [x for _, step, value in steps for x in (step, b"" if value is None else value)]
        async with _report_faults(put):
            return bool(await self._commit(keys, arguments))

    async def read_capacity(self) -> float:
        async with _report_faults():
            try:
                memory = await self._redis.info("memory")
            except ResponseError:  # Some hosted services refuse this command.
                return math.inf
        return max(USABLE_SHARE * int(memory.get("maxmemory", 0)) or math.inf, LEAST_BYTES)


class RedisVersion1:
    """The hashes in which release 7f6a518 kept responses."""

    def __init__(self, rows: RedisRows) -> None:
        self._redis = rows._redis

    async def get(self, keys: Sequence[str], fields: Sequence[str]) -> list[dict[str, bytes]]:
        async with _report_faults():
            rows = [await self._redis.hmget(key, list(fields)) for key in keys]
        return [{f: v for f, v in zip(fields, row, strict=True) if v is not None} for row in rows]

    async def delete(self, key: str) -> None:
        async with _report_faults():
            await self._redis.unlink(key)


@asynccontextmanager
async def _report_faults(*sent: object) -> AsyncIterator[None]:
    try:
        async with asyncio.timeout(wait_s := allow_seconds(*sent)):
            yield
    except TimeoutError:
        raise StoreDown(f"Redis did not answer in {wait_s:.0f} s") from None
    except (RedisError, OSError) as error:
        raise StoreDown(f"Redis failed with {type(error).__name__}: {error}") from None
