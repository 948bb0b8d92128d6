"""Opens the backends that the settings name, and holds everything that is kept in them."""

import math
import time
from contextlib import suppress
from dataclasses import dataclass
from typing import TypeVar

from beamsplit.errors import Unavailable
from beamsplit.runtime.loops import Loop
from beamsplit.settings import StoreSettings
from beamsplit.store.backend import Objects, Rows
from beamsplit.store.backends.disk import DiskClient
from beamsplit.store.files import FileStore
from beamsplit.store.memory import MemoryBackend
from beamsplit.store.records import EXPIRY, RecordStore
from beamsplit.store.responses import ResponseStore
from beamsplit.store.shared import Shared
from beamsplit.store.space import Space
from beamsplit.store.table import RowTable, split_key
from beamsplit.store.usage import UsageStore

T = TypeVar("T")

SWEEP_S = 60


@dataclass(frozen=True)
class StoreIdentity:
    """Whose store it is. With no port, a store that the settings do not locate is temporary."""

    application: str = "beamsplit"
    port: int | None = None
    version_1: MemoryBackend | None = None
    """Where an earlier release kept its responses, if it had no Redis."""


class Store:
    def __init__(self, settings: StoreSettings, shared: Shared, identity: StoreIdentity) -> None:
        self.is_on = settings.is_on
        rows, version_1 = _open_rows(settings, shared, identity)
        self.table = table = RowTable(rows)
        self._space = Space(table, "max_bytes", settings.max_bytes, has_rows=True)
        file_space = Space(table, "max_files_bytes", settings.max_files_bytes, has_rows=False)
        self.files = FileStore(table, _open_objects(settings, shared, identity), file_space)
        self.responses = ResponseStore(settings, table, self._space, version_1)
        self.usage = UsageStore(table)
        self._sweeping, self._swept_at = Loop(self.sweep), -math.inf

    def records(self, kind: str, shape: type[T], version: int = 1) -> RecordStore[T]:
        return RecordStore(self.table, self._space, self.files, kind, shape, version)

    def sweep_if_due(self) -> None:
        if time.monotonic() > self._swept_at + SWEEP_S:
            self._swept_at = time.monotonic()
            self._sweeping.start()

    async def sweep(self) -> None:
        """Erases what has expired. Readers already take it for gone."""
        sweeps = self.responses.sweep, self._sweep_records, self.files.sweep, self.usage.sweep
        for sweep in sweeps:
            with suppress(Unavailable):
                await sweep()

    async def _sweep_records(self) -> None:
        async for keys in self.table.walk_expired(EXPIRY):
            for *_, kind, record_id in map(split_key, keys):
                await self.records(kind, object).delete(record_id, if_expired=True)


def _open_rows(
    settings: StoreSettings, shared: Shared, identity: StoreIdentity
) -> tuple[Rows, MemoryBackend | None]:
    if settings.url and not settings.sqlite_path:
        # Imported here, so that an ingress with no Redis does not load its client.
        from beamsplit.store.backends.redis import RedisRows, RedisVersion1

        return (rows := RedisRows(settings.url, identity.application)), RedisVersion1(rows)
    location = settings.sqlite_path, identity.application, identity.port
    return DiskClient(shared, location), identity.version_1


def _open_objects(settings: StoreSettings, shared: Shared, identity: StoreIdentity) -> Objects:
    if settings.files_url and "://" in settings.files_url:
        from beamsplit.store.backends.bucket import Bucket

        return Bucket(settings.files_url)
    beside_database = settings.sqlite_path and f"{settings.sqlite_path}.files"
    location = settings.files_url or beside_database, identity.application, identity.port
    return DiskClient(shared, location)
