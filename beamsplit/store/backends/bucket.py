"""Keeps the pieces of files in S3 or GCS."""

import asyncio
from collections import defaultdict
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
        by_name: defaultdict[str, list[Span]] = defaultdict(list)
        for span in spans:
            by_name[span[0]].append(span)
        found: dict[Span, bytes] = {}

        async def read_object(name: str, own: list[Span]) -> None:
            starts, ends = [span[1] for span in own], [span[2] for span in own]
            async with self._reading:
                ranges = await self._store.get_ranges_async(name, starts=starts, ends=ends)
                found.update(zip(own, map(bytes, ranges), strict=True))

        with self._report_faults():
            try:
                await asyncio.gather(*(read_object(*each) for each in by_name.items()))
            except FileNotFoundError:
                return None
        return [found[span] for span in spans]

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
