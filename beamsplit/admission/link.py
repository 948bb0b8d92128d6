"""An ingress's end of the ledger. It reports reservations in batches, and passes on the answers."""

import asyncio
import itertools
import logging
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from beamsplit.admission.ledger import Ledger
from beamsplit.admission.messages import LedgerAnswer, LedgerReport, Totals
from beamsplit.admission.reservation import Reservation
from beamsplit.runtime.loops import Loop
from beamsplit.store.backend import StoreDown
from beamsplit.store.shared import Shared, SharedObjects

logger = logging.getLogger(__name__)

REPORT_S = 0.5
# Requests wait for the ledger, so its timeout is shorter than the response store's.
ANSWER_S = 2.0


class LedgerLink:
    """Connects one ingress to the shared ledger.

    While that is down, it keeps a ledger of its own. Its loops end when it is idle."""

    def __init__(self, shared: Shared, slots_of: Callable[[str], int | None]) -> None:
        self._shared = self._host = shared
        self._slots_of = slots_of
        self._name = secrets.token_hex(8)
        self._numbers = itertools.count()
        self._reservations: dict[int, Reservation] = {}
        self._reported: dict[int, Totals] = {}
        self._changed: set[int] = set()
        self._waiting: set[int] = set()
        self._has_changes = asyncio.Event()
        self._is_known = False
        """Whether the ledger has all that was reported."""
        self._reporting, self._listening = Loop(self._report_all), Loop(self._listen)
        self._reconnecting = Loop(self._reconnect)

    def add(self, reservation: Reservation) -> int:
        self._reservations[number := next(self._numbers)] = reservation
        return number

    def report_soon(self, number: int | None) -> None:
        if number is not None and number in self._reservations:
            self._changed.add(number)
            self._has_changes.set()
            self._reporting.start()

    async def find_full(self) -> set[str]:
        return await self._call("find_full") or set()

    async def _report_all(self) -> None:
        due = time.monotonic() + REPORT_S
        while self._reservations:
            with suppress(TimeoutError):
                async with asyncio.timeout(due - time.monotonic()):
                    await self._has_changes.wait()
            self._has_changes.clear()
            numbers, self._changed = self._changed, set()
            changes = {
                n: self._reservations[n].read_totals() for n in numbers if n in self._reservations
            }
            models = {totals.model for totals in changes.values()}
            if not self._is_known or time.monotonic() >= due:
                # Tokens are counted here, so that a chunk costs nothing.
                due = time.monotonic() + REPORT_S
                every = {
                    number: reservation.read_totals()
                    for number, reservation in self._reservations.items()
                }
                models = {totals.model for totals in every.values()}
                known = self._reported if self._is_known else {}
                changes |= {n: totals for n, totals in every.items() if totals != known.get(n)}
            await self._report(changes, models)

    async def _report(self, changes: dict[int, Totals], models: set[str]) -> None:
        slots = {model: self._slots_of(model) for model in models}
        report = LedgerReport(self._name, changes, len(changes) == len(self._reservations), slots)
        self._is_known = True
        answer: LedgerAnswer | None = await self._call("record", report)
        if answer is None:
            self._start_over()
            return
        self._reported |= changes
        for number, status in answer.statuses.items():
            self._reservations[number].on_checked(status)
        self._pass_on(answer.grants)
        for number, totals in changes.items():
            if totals.is_over:
                del self._reservations[number], self._reported[number]
                self._waiting.discard(number)
            elif self._reservations[number].is_waiting:
                self._waiting.add(number)
                self._listening.start()

    async def _listen(self) -> None:
        while self._waiting:
            self._pass_on(await self._call("wait_for_grants", self._name) or {})

    def _pass_on(self, grants: dict[int, int]) -> None:
        for number, total in grants.items():
            if reservation := self._reservations.get(number):
                reservation.on_granted(total)
                if not reservation.is_waiting:
                    self._waiting.discard(number)

    async def _call(self, method: str, *arguments: object) -> Any:
        """Calls the shared ledger. Returns None if that fails."""
        if (host := self._host) is not self._shared:
            self._reconnecting.start()
            return await host.call(Ledger, method, *arguments)
        try:
            async with asyncio.timeout(ANSWER_S):
                return await host.call(Ledger, method, *arguments)
        except (StoreDown, TimeoutError) as cause:
            if self._host is host:
                why = str(cause) or "it is slow"
                logger.warning("The shared ledger is down (%s), so this ingress counts alone.", why)
                self._host = SharedObjects()
                self._start_over()
            return None

    async def _reconnect(self) -> None:
        await asyncio.sleep(REPORT_S)
        with suppress(StoreDown):
            await self._shared.call(Ledger, "find_full")
            logger.warning("The shared ledger is back.")
            self._host = self._shared
            self._start_over()

    def _start_over(self) -> None:
        self._is_known = False
        self._has_changes.set()
