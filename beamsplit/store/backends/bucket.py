"""Keeps the pieces of files in S3 or GCS."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from datetime import timedelta
from functools import cached_property

from obstore.exceptions import BaseError
from obstore.store import ObjectStore, from_url

from beamsplit.store.backend import Span, StoreDown

READS_AT_ONCE = 8


class Bucket:
    """Its credentials and endpoint come from the environment of the ingress's node."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._reading = asyncio.Semaphore(READS_AT_ONCE)

    @cached_property
    def _store(self) -> ObjectStore:
        return from_url(
            self._url, retry_config={"max_retries": 3, "retry_timeout": timedelta(seconds=30)}
        )

    async def write(self, name: str, data: bytes) -> None:
        with self._report_faults():
            await self._store.put_async(name, data, use_multipart=False)

    async def read(self, spans: Sequence[Span]) -> list[bytes] | None:
        found = []
        with self._report_faults():
            try:
                async with self._reading:
                    for name, start, stop in spans:
                        data = await self._store.get_range_async(name, start=start, end=stop)
                        found.append(bytes(data))
            except FileNotFoundError:
                return None
        return found

    async def remove(self, names: Sequence[str]) -> None:
        with self._report_faults():
            for name in names:
                with suppress(FileNotFoundError):
                    await self._store.delete_async(name)

    @contextmanager
    def _report_faults(self) -> Iterator[None]:
        try:
            yield
        except (BaseError, OSError) as error:
            reason = str(error).partition("\n")[0]
            raise StoreDown(f"{self._url} failed with {type(error).__name__}: {reason}") from None
