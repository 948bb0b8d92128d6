"""Has each grammar compiled once, by a bounded set of worker processes."""

import asyncio
import pickle
import threading
from collections import deque
from collections.abc import AsyncIterator, Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from dataclasses import replace

from blake3 import blake3
from cachetools import LRUCache

from beamsplit.errors import InvalidRequest, Overloaded
from beamsplit.media.cache import SingleFlight
from beamsplit.prompts.grammar.constraints import Constraint
from beamsplit.prompts.grammar.worker import Job, Outcome, Worker
from beamsplit.settings import MIB, GrammarSettings

QUICK_S = 1
CACHE_BYTES = 64 * MIB
ENTRY_BYTES = 4096

# A worker belongs to no model, so every compiler in the process draws on the same idle ones.
_idle: deque[Worker] = deque()


class Compiler:
    """A job starts in the quick lane and moves to the slow one after `QUICK_S`, so that slow
    grammars wait only for each other. Each lane runs `workers` jobs at once."""

    def __init__(self, settings: GrammarSettings) -> None:
        self._settings = settings
        self._quick = asyncio.Semaphore(settings.workers)
        self._slow = asyncio.Semaphore(settings.workers)
        self._threads = ThreadPoolExecutor(2 * settings.workers, "grammar")
        self._in_flight: SingleFlight[Outcome] = SingleFlight()
        # Agents send the same tools with every turn. A refusal is kept too.
        self._outcomes: LRUCache[Hashable, Outcome] = LRUCache(CACHE_BYTES, _measure_size)
        self._lock = threading.Lock()

    @staticmethod
    def make_key(job: Job) -> tuple[Hashable, Job]:
        """Returns the job's cache key, and the job without its messages, which no grammar needs."""
        constrainer, conversation, thinking = job
        bare = replace(conversation, messages=(), documents=(), template_kwargs={})
        key = constrainer, thinking, blake3(pickle.dumps(bare)).digest()
        return key, (constrainer, bare, thinking)

    def get_cached(self, key: Hashable) -> Constraint | None:
        """Returns the cached result for this key, if any. Thread-safe."""
        with self._lock:
            outcome = self._outcomes.get(key)
        return _raise_if_refused(outcome) if outcome else None

    async def compile(self, key: Hashable, job: Job) -> Constraint:
        """Compiles the job's grammar.

        The work stops when the last request that waits for it is cancelled."""
        return self.get_cached(key) or _raise_if_refused(
            await self._in_flight.join(key, lambda: self._compile_and_keep(key, job))
        )

    async def _compile_and_keep(self, key: Hashable, job: Job) -> Outcome:
        outcome = await self._run_in_lanes(job)
        with self._lock, suppress(ValueError):  # It may be larger than the whole cache.
            self._outcomes[key] = outcome
        return outcome

    async def _run_in_lanes(self, job: Job) -> Outcome:
        async with AsyncExitStack() as attempt:
            async with self._enter_lane(self._quick):
                running = await attempt.enter_async_context(self._start(job))
                await asyncio.wait([running], timeout=QUICK_S)
                if running.done():
                    return running.result()
            if not self._slow.locked():
                async with self._slow:
                    return await running
        # The slow lane was full, so that attempt was stopped. This one starts afresh.
        async with self._enter_lane(self._slow), self._start(job) as running:
            return await running

    @asynccontextmanager
    async def _enter_lane(self, lane: asyncio.Semaphore) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(self._settings.cpu_s):
                await lane.acquire()
        except TimeoutError:
            raise Overloaded(
                f"No worker was free to compile the grammar for {self._settings.cpu_s:g} s; "
                f"there are {self._settings.workers} (ingress.grammar.workers).",
                code="overloaded",
            ) from None
        try:
            yield
        finally:
            lane.release()

    @asynccontextmanager
    async def _start(self, job: Job) -> AsyncIterator[asyncio.Future[Outcome]]:
        """Starts the job in a worker. On exit, the worker is killed if it has not finished."""
        loop, worker, running = asyncio.get_running_loop(), _take_free_worker(), None
        try:
            await loop.run_in_executor(self._threads, worker.wait_until_ready)
            running = loop.run_in_executor(self._threads, worker.compile, job, self._settings)
            yield running
        finally:
            has_finished = running and running.done() and not running.cancelled()
            if has_finished and len(_idle) < self._settings.workers:
                _idle.append(worker)
            else:
                worker.kill()
            if running:
                running.cancel()


def start_idle_worker() -> None:
    """Starts a worker ahead of the first grammar, which would otherwise wait for its imports."""
    _idle.append(_take_free_worker())


def _take_free_worker() -> Worker:
    with suppress(IndexError):
        while True:
            if (worker := _idle.pop()).is_alive:
                return worker
    return Worker()


def _raise_if_refused(outcome: Outcome) -> Constraint:
    if isinstance(outcome, InvalidRequest):
        raise type(outcome)(*outcome.args)  # A copy, since each protocol renames its `param`.
    return outcome


def _measure_size(outcome: Outcome) -> int:
    grammar = outcome.grammar if isinstance(outcome, Constraint) else None
    return ENTRY_BYTES + (2 * len(grammar.llguidance) if grammar else 0)
