"""In-process servers with teams, whose models can be held, filled and broken."""

import asyncio
import threading
from contextlib import contextmanager
from unittest import mock

from beamsplit.admission.states import Queue
from beamsplit.store.backend import StoreDown
from beamsplit.store.shared import SharedObjects
from tests.inprocess import LocalBackend
from tests.servers import Endpoint

SLOTS, QUEUE = 2, 4


class SharedThread:
    """Stands in for the shared actor, for servers that each have an event loop of their own."""

    def __init__(self, loop):
        self._loop, self.objects, self.is_down = loop, SharedObjects(), False

    async def call(self, *arguments):
        if self.is_down:
            raise StoreDown("the test stopped it")
        call = asyncio.run_coroutine_threadsafe(self.objects.call(*arguments), self._loop)
        return await asyncio.wrap_future(call)


@contextmanager
def shared_thread():
    loop = asyncio.new_event_loop()
    (thread := threading.Thread(target=loop.run_forever, daemon=True)).start()
    try:
        yield SharedThread(loop)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()


class SteeredBackend(LocalBackend):
    """A model in `held` makes nothing, one in `faults` raises, and `reported` overrides states."""

    def __init__(self, settings):
        super().__init__(settings)
        self.held, self.faults, self.reported, self.asked = set(), {}, {}, []

    def reset(self):
        for record in (self.held, self.faults, self.reported, self.asked, self.generations):
            record.clear()

    async def _steer(self, model, on_taken):
        self.asked.append(model)
        on_taken("local", None)
        while model in self.held:  # noqa: ASYNC110 (the test sets it from another thread)
            await asyncio.sleep(0.005)
        if fault := self.faults.get(model):
            raise fault

    async def generate(self, model, *arguments, **options):
        await self._steer(model, options["on_taken"])
        async for delta in super().generate(model, *arguments, **options):
            yield delta

    async def pool(self, model, *arguments):
        await self._steer(model, arguments[-1])
        return await super().pool(model, *arguments)

    async def states(self):
        return await super().states() | self.reported


def small_queues(held_back, draining=()):
    """`held_back` gets each change in the count that the autoscaler would be told."""
    return lambda model: Queue(0, QUEUE, SLOTS, held_back.append, lambda _: model not in draining)


def early_keep_alives(server):
    """A stream that is opened in this context gets its headers soon, even if it has to wait.

    Elsewhere a refusal must have its own status, however slow the machine."""
    return mock.patch.dict(vars(server.settings.ingress), keep_alive_s=0.2)


def with_key(server, key):
    return Endpoint(server.url, key)
