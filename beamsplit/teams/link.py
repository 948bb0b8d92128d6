"""An ingress's end of the ledger. It reports claims in batches, and passes on the answers."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

from beamsplit.store.backend import StoreDown
from beamsplit.store.shared import Shared, SharedObjects
from beamsplit.teams.claims import Answer, Claim, Report, Standing
from beamsplit.teams.ledger import Ledger

logger = logging.getLogger(__name__)

REPORT_S = 0.5
# Requests wait for the ledger, so it is given up sooner than the store of responses is.
ANSWER_S = 2.0


class Holder(Protocol):
    @property
    def is_waiting(self) -> bool: ...

    def claim(self) -> Claim: ...

    def on_standing(self, standing: Standing) -> None: ...

    def on_grant(self, total: int) -> None: ...


class Link:
    """While the shared ledger is down, it keeps one of its own. Its tasks end when it is idle."""

    def __init__(self, shared: Shared, slots_of: Callable[[str], int | None]) -> None:
        self._shared = self._keeper = shared
        self._slots_of = slots_of
        self._name = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._holders: dict[int, Holder] = {}
        self._reported: dict[int, Claim] = {}
        self._changed: set[int] = set()
        self._waiting: set[int] = set()
        self._has_changes = asyncio.Event()
        self._is_known = False
        """Whether the ledger has all that was reported."""
        self._tasks: dict[Callable[[], Any], asyncio.Task[None]] = {}

    def add(self, holder: Holder) -> int:
        self._holders[number := next(self._numbers)] = holder
        return number

    def changed(self, number: int) -> None:
        if number in self._holders:
            self._changed.add(number)
            self._has_changes.set()
            self._keep_running(self._report_all)

    async def full_models(self) -> set[str]:
        return await self._call("full_models") or set()

    def _keep_running(self, job: Callable[[], Any]) -> None:
        if job not in self._tasks or self._tasks[job].done():
            self._tasks[job] = asyncio.create_task(job())

    async def _report_all(self) -> None:
        due = time.monotonic() + REPORT_S
        while self._holders:
            with suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic()):
                    await self._has_changes.wait()
            self._has_changes.clear()
            numbers, self._changed = self._changed, set()
            claims = {n: self._holders[n].claim() for n in numbers if n in self._holders}
            models = {claim.model for claim in claims.values()}
            if not self._is_known or time.monotonic() >= due:
                # Tokens are counted here, so that a chunk costs nothing.
                due = time.monotonic() + REPORT_S
                every = {number: holder.claim() for number, holder in self._holders.items()}
                models = {claim.model for claim in every.values()}
                known = self._reported if self._is_known else {}
                claims |= {n: claim for n, claim in every.items() if claim != known.get(n)}
            await self._report(claims, models)

    async def _report(self, claims: dict[int, Claim], models: set[str]) -> None:
        slots = {model: self._slots_of(model) for model in models}
        report = Report(self._name, claims, len(claims) == len(self._holders), slots)
        self._is_known = True
        answer: Answer | None = await self._call("record", report)
        if answer is None:
            self._start_over()
            return
        self._reported |= claims
        for number, standing in answer.standings.items():
            self._holders[number].on_standing(standing)
        self._pass_on(answer.grants)
        for number, claim in claims.items():
            if claim.is_over:
                del self._holders[number], self._reported[number]
                self._waiting.discard(number)
            elif self._holders[number].is_waiting:
                self._waiting.add(number)
                self._keep_running(self._listen)

    async def _listen(self) -> None:
        while self._waiting:
            self._pass_on(await self._call("grants", self._name) or {})

    def _pass_on(self, grants: dict[int, int]) -> None:
        for number, total in grants.items():
            if holder := self._holders.get(number):
                holder.on_grant(total)
                if not holder.is_waiting:
                    self._waiting.discard(number)

    async def _call(self, method: str, *arguments: object) -> Any:
        """None if the shared ledger fails."""
        if (keeper := self._keeper) is not self._shared:
            self._keep_running(self._reconnect)
            return await keeper.call(Ledger, method, *arguments)
        try:
            async with asyncio.timeout(ANSWER_S):
                return await keeper.call(Ledger, method, *arguments)
        except (StoreDown, TimeoutError) as cause:
            if self._keeper is keeper:
                why = str(cause) or "it is slow"
                logger.warning("The shared ledger is down (%s), so this ingress counts alone.", why)
                self._keeper = SharedObjects()
                self._start_over()
            return None

    async def _reconnect(self) -> None:
        await asyncio.sleep(REPORT_S)
        with suppress(StoreDown):
            await self._shared.call(Ledger, "full_models")
            logger.warning("The shared ledger is back.")
            self._keeper = self._shared
            self._start_over()

    def _start_over(self) -> None:
        self._is_known = False
        self._has_changes.set()
