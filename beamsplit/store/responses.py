"""The format of a stored response, and who may read one. docs/responses.md describes both."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Literal

from beamsplit.errors import NotFound, TooLarge, Unavailable, quote
from beamsplit.settings import StoreSettings
from beamsplit.store.backend import StoreBackend, StoreDown, size_of

KEY_PREFIX = "beamsplit:response:"
VERSION = b"1"
"""Later releases must go on reading this version. Adding a field does not need a new one."""
Field = Literal["response", "input", "output"]
"""Each holds JSON: the response without its output, and the two lists of items."""


class ResponseStore:
    """An owner is `anyone`, `key:` and a key's digest, or `team:` and a name.

    More owners may follow on further lines. What those stored can be read too, so that a key keeps
    its responses when it joins a team."""

    def __init__(self, settings: StoreSettings, memory: StoreBackend) -> None:
        """`memory` is used unless the settings name a Redis."""
        self._settings = settings
        self._backend = memory
        if settings.url:
            # Imported here, so that an ingress with no Redis does not load its client.
            from beamsplit.store.redis import RedisBackend

            self._backend = RedisBackend(settings.url)

    @property
    def is_on(self) -> bool:
        return bool(self._settings.ttl_s and self._settings.max_bytes)

    async def write(self, response_id: str, owner: str, fields: Mapping[Field, bytes]) -> None:
        record = {"version": VERSION, "owner": owner.encode().splitlines()[0]}
        record.update(fields.items())
        ttl_s, max_bytes = self._settings.ttl_s, self._settings.max_bytes
        if (size := size_of(record)) > max_bytes:
            raise TooLarge(
                f"The response and its input take {size:,} bytes; the server's store.max_bytes is "
                f"{max_bytes:,}. Send images by URL, or set store to false.",
                "store",
            )
        with _report_outages():
            await self._backend.put(KEY_PREFIX + response_id, record, ttl_s, max_bytes)

    async def read(
        self, response_ids: Sequence[str], owner: str, fields: Sequence[Field]
    ) -> dict[str, list[bytes]]:
        """Reads the fields of each of `owner`'s responses. Another owner's looks like a missing
        one."""
        if not self.is_on:
            return {}
        keys = [KEY_PREFIX + response_id for response_id in response_ids]
        with _report_outages():
            records = await self._backend.get(keys, ["version", "owner", *fields])
        found = {}
        for response_id, record in zip(response_ids, records, strict=True):
            if record.get("owner") not in owner.encode().splitlines():
                continue
            if (version := record.get("version", b"")) != VERSION:
                raise Unavailable(
                    f"Response {response_id!r} is stored in version "
                    f"{version.decode(errors='replace')} of the format, and this server reads "
                    f"version {VERSION.decode()}. A newer release of Beamsplit can read it.",
                    code="store_version",
                )
            found[response_id] = [record[field] for field in fields]
        return found

    async def read_one(
        self, response_id: str, owner: str, fields: Sequence[Field], param: str | None = None
    ) -> list[bytes]:
        found = await self.read([response_id], owner, fields)
        if response_id not in found:
            raise self.not_found("response", response_id, param)
        return found[response_id]

    async def delete(self, response_id: str, owner: str) -> None:
        await self.read_one(response_id, owner, ())
        with _report_outages():
            await self._backend.delete(KEY_PREFIX + response_id)

    def not_found(self, kind: str, missing_id: str, param: str | None) -> NotFound:
        settings = self._settings
        limit = "Redis's maxmemory" if settings.url else f"store.max_bytes ({settings.max_bytes:,})"
        why = (
            "A response is kept, for the API key or team that made it, until it is older than the "
            f"server's store.ttl_s ({settings.ttl_s:,.10g} s) or newer ones fill {limit}."
            if self.is_on
            else "Nothing is stored, because the server's store.ttl_s or store.max_bytes is 0."
        )
        previous = "previous_" if param == "previous_response_id" else ""
        return NotFound(
            f"No {kind} {quote(missing_id)} is stored. {why} To go on without it, send the "
            "earlier items again in input.",
            param,
            f"{previous}{kind}_not_found",
        )


@contextmanager
def _report_outages() -> Iterator[None]:
    try:
        yield
    except StoreDown as cause:
        logging.getLogger(__name__).warning("The store of responses is down: %s", cause)
        raise Unavailable(
            "The store of responses is down; the server's log has the cause. A request with store "
            "set to false and its whole conversation in input does not need it.",
            code="store_unavailable",
        ) from None
