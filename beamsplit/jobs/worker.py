"""Runs jobs under leases, so that any ingress can take over from one that has died."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Generic, Protocol, TypeVar

from beamsplit.admission.usage import Caller
from beamsplit.errors import ApiError, Overloaded, ReplicaLost, Unavailable
from beamsplit.jobs.window import Windows
from beamsplit.pipeline.gateway import Gateway
from beamsplit.pipeline.lifetime import Lifetime
from beamsplit.runtime.loops import Loop
from beamsplit.store.files import StoredFile
from beamsplit.store.records import Lease, LeaseLost, Record, RecordStore

logger = logging.getLogger(__name__)

# A dead ingress's jobs stand still for this long.
LEASE_S = 8.0
# A renewal also shows whether the job has been cancelled.
RENEW_S = 1.0
CLAIMS_AT_ONCE = 64
CLAIM_WAIT_S = 2.0
# A request whose replicas keep dying may be the cause, so it is not tried for ever.
MOST_LOSSES = 2
# Nor is one that keeps meeting some other passing fault, such as a lack of GPU memory.
MOST_FAULTS = 10
# A job whose ingresses keep dying may be the cause. It is ended once its lease has lapsed this
# many times in all, or this many times with no progress in between.
MOST_LAPSES = 20
MOST_STALLS = 5
# If it cannot even be ended in this many tries, it is dropped without being read.
ENDING_TRIES = 2


class Stoppable(Protocol):
    @property
    def must_stop(self) -> bool:
        """Whether the job has been cancelled, or has run out of time."""


Data = TypeVar("Data", bound=Stoppable)
T = TypeVar("T")


@dataclass(frozen=True)
class JobKind(Generic[Data]):
    name: str
    data: type[Data]
    run: Callable[["LeasedJob[Data]"], Awaitable[None]]
    """Goes on from whatever the store holds, and finishes the job."""

    def records(self, gateway: Gateway) -> RecordStore[Data]:
        return gateway.store.records(self.name, self.data, version=1)


class LeasedJob(Generic[Data]):
    """A job whose lease this ingress holds. The store refuses its writes once another has it."""

    record: Record[Data]

    def __init__(self, jobs: "Jobs", kind: JobKind[Data], lease: Lease) -> None:
        self.jobs, self.gateway, self.lease, self.id = jobs, jobs.gateway, lease, lease.id
        self.records = kind.records(jobs.gateway)
        self.has_news = asyncio.Event()
        """Set when the job next writes to the store, and then replaced."""
        self.has_left = asyncio.Event()
        self.loop = Loop(self._hold)
        self._kind, self._is_finishing = kind, False
        self._stopped = asyncio.Event()
        excess = max(lease.lapses - MOST_LAPSES, lease.stalls - MOST_STALLS)
        self.fault = _explain_lapses(lease) if excess >= 0 else None
        """Set if the job must end with this error, and ask for nothing more."""
        self.is_hopeless = excess >= ENDING_TRIES

    async def run_until_stopped(self, *works: Callable[[], Awaitable[object]]) -> None:
        """Runs the works until one ends, or the job must stop."""
        if not self._stopped.is_set():
            await race(*(work() for work in works), self._stopped.wait())

    async def ask_patiently(
        self,
        caller: Caller,
        endpoint: str,
        ask: Callable[[Lifetime], Awaitable[T]],
        is_final: Callable[[ApiError], bool] = lambda error: False,
    ) -> T | ApiError:
        """Asks until there is a reply, or an error that waiting would not mend.

        An error that has a code or names a model, such as a full queue, is retried without limit.
        Each try has a lifetime of its own, and only the last counts as a request."""
        losses = faults = 0
        while True:
            with self.gateway.open(caller, endpoint) as lifetime:
                usage = lifetime.usage
                try:
                    return await ask(lifetime)
                except ApiError as error:
                    # Nobody gets a failed try's tokens, so they are not charged.
                    usage.forget_attempt()
                    usage.end(error.status, error)
                    losses += isinstance(error, ReplicaLost)
                    faults += not (error.code or error.model)
                    is_spent = losses > MOST_LOSSES or faults > MOST_FAULTS
                    is_passing = isinstance(error, Overloaded | Unavailable)
                    if is_spent or not is_passing or is_final(error):
                        return error
                    usage.is_counted, wait_s = False, error.retry_after_s or 1
                except asyncio.CancelledError:
                    if not self._stopped.is_set():
                        # The ingress that takes the job over counts it, and all of its tokens.
                        usage.forget_attempt()
                        usage.is_counted = False
                    raise
            await asyncio.sleep(wait_s)

    async def append(
        self, log: str, entries: Mapping[int, bytes], change: Callable[[Data], Data] | None = None
    ) -> None:
        await self._persist(lambda: self.records.append(self.lease, log, entries, change))
        self.lease = replace(self.lease, stalls=0)

    async def update(self, change: Callable[[Data], Data], **options: Any) -> Data:
        write = partial(self.records.update, self.id, change, self.lease, **options)
        return self._see(await self._persist(write))

    async def finish(self, change: Callable[[Data], Data], **options: Any) -> None:
        self._is_finishing = True
        await self.update(change, finish=True, **options)

    async def _hold(self) -> None:
        """Runs the job, and keeps its lease meanwhile."""
        try:
            with suppress(LeaseLost):
                self._see(await self._persist(partial(self.records.renew, self.lease, LEASE_S)))
                await race(self._kind.run(self), self._keep_lease())
        except Exception:
            logger.exception("%s failed here, and goes on when its lease lapses.", self.id)
        finally:
            self.has_left.set()
            if self.jobs.running.get(self.id) is self:
                del self.jobs.running[self.id]

    async def _persist(self, write: Callable[[], Awaitable[T]]) -> T:
        """Repeats a write for as long as the store is down, so that finished work is kept."""
        while True:
            with suppress(Unavailable):
                result = await write()
                self.has_news.set()
                self.has_news = asyncio.Event()
                return result
            await asyncio.sleep(RENEW_S)

    async def _keep_lease(self) -> None:
        while True:
            await asyncio.sleep(RENEW_S)
            try:
                self._see(await self.records.renew(self.lease, LEASE_S))
            except LeaseLost:
                # Finishing ends the lease before it erases what the job no longer needs.
                if not self._is_finishing:
                    raise
            except Unavailable:
                pass

    def _see(self, record: Record[Data] | None) -> Data:
        if record is None:
            raise LeaseLost
        self.record = record
        if record.data.must_stop:
            self._stopped.set()
        return record.data


class Jobs:
    """The jobs of one ingress. With none, nothing of it runs."""

    def __init__(self, gateway: Gateway, kinds: Sequence[JobKind[Any]]) -> None:
        self.gateway, self.kinds = gateway, kinds
        self.running: dict[str, LeasedJob[Any]] = {}
        self.windows = Windows(gateway)
        self._is_leaving, self._claiming = False, asyncio.Lock()

    async def submit(
        self,
        kind: JobKind[Data],
        job_id: str,
        owner: str,
        data: Data,
        ttl_s: float,
        file: StoredFile,
    ) -> LeasedJob[Data]:
        """Stores a job, which holds its file until it ends, and starts it at this ingress."""
        lease = await kind.records(self.gateway).create(job_id, owner, data, ttl_s, file, LEASE_S)
        assert lease
        return self._start(kind, lease)

    async def take_over(self) -> None:
        """Starts the jobs whose leases have lapsed. An ingress calls this every few seconds."""
        with suppress(Unavailable, TimeoutError):
            async with asyncio.timeout(CLAIM_WAIT_S), self._claiming:
                for kind in self.kinds if self.gateway.store.is_on and not self._is_leaving else ():
                    for lease in await kind.records(self.gateway).claim(LEASE_S, CLAIMS_AT_ONCE):
                        logger.info("This ingress takes over %s.", lease.id)
                        self._start(kind, lease)

    async def hand_back(self) -> None:
        """Stops this ingress's jobs, so that another need not wait for their leases to lapse."""
        async with self._claiming:
            self._is_leaving, jobs = True, list(self.running.values())
        for job in jobs:
            job.loop.stop()
        with suppress(TimeoutError):
            async with asyncio.timeout(CLAIM_WAIT_S):
                endings = [job.records.renew(job.lease, 0) for job in jobs]
                await asyncio.gather(*endings, return_exceptions=True)

    def _start(self, kind: JobKind[Data], lease: Lease) -> LeasedJob[Data]:
        self.running[lease.id] = job = LeasedJob(self, kind, lease)
        job.loop.start()
        return job


def _explain_lapses(lease: Lease) -> ApiError:
    logger.error("%s is ended, because its lease has lapsed %d times.", lease.id, lease.lapses)
    return ApiError(
        f"The work was interrupted {lease.lapses} times by a failure of the server, which it may "
        "have caused, so it is not tried again.",
        code="job_interrupted",
    )


async def race(*calls: Awaitable[object]) -> None:
    """Runs the calls until one ends, and raises its error. The others are cancelled and awaited."""
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    next(task for task in tasks if task in done).result()
