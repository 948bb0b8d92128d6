"""A small model of vLLM's scheduler and prefix cache, and of replicas around it, in virtual time.

As in vLLM, prompts are read first come first served in chunks, a step is scheduled while the last
one runs, the longest idle page is evicted first, and the newest reply is preempted for memory.
Step times are those of the benchmarks' simulated GPU.
"""

import asyncio
import functools
from collections import Counter, OrderedDict, deque
from types import SimpleNamespace

from ray.serve._private.common import RequestMetadata
from ray.serve.request_router import PendingRequest, ReplicaID

from beamsplit.admission.holds import follow_holds
from beamsplit.engines.protocol import CacheSize
from beamsplit.generation import Delta
from beamsplit.scheduling.prefixes import RecentPrompts
from beamsplit.scheduling.scheduler import ReplicaScheduler
from beamsplit.settings import ModelSettings
from benchmarks import simulator
from deployments.transport.prefix_router import PrefixRouter

PAGE = 128
STEP_TOKENS = 8192
PREFILL_TOKENS_PER_S = 20_000
CONTEXT_TOKENS_PER_S = 15e6


def virtual(test):
    """Runs an async test in virtual time."""

    @functools.wraps(test)
    def run(*arguments, **keywords):
        return simulator.run_in_virtual_time(test(*arguments, **keywords))

    return run


def now():
    return asyncio.get_running_loop().time()


class Sequence:
    def __init__(self, generation, sink):
        self.ids, self.sink, self.left = generation.context_ids, sink, generation.max_tokens_left
        self.pages, self.read, self.cached = [], 0, None
        self.unsent = self.left
        self.ended = asyncio.get_running_loop().create_future()

    def name_page(self, number):
        """The tests' prompts are runs of distinct tokens, so a page's last one identifies it."""
        return number, self.ids[PAGE * number + PAGE - 1]


class PagedEngine:
    """Each token is a hash of the one before and of its position."""

    def __init__(self, slots=256, cache_tokens=160_000):
        self.slots, self.cache_tokens = slots, cache_tokens
        self.running, self.waiting = [], deque()
        self.preemptions = 0
        self._idle, self._users = OrderedDict(), Counter()
        self._unused = cache_tokens // PAGE
        self._stepping = None

    async def write_reply(self, generation, sink):
        self.waiting.append(sequence := Sequence(generation, sink))
        if not self._stepping or self._stepping.done():
            self._stepping = asyncio.create_task(self._run())
        try:
            await sequence.ended
        finally:
            if sequence in self.waiting:
                self.waiting.remove(sequence)
            elif sequence in self.running:
                self._free(sequence)

    async def _run(self):
        busy_until, loop = now(), asyncio.get_running_loop()
        while self.running or self.waiting:
            outputs, step_s = self._schedule()
            starts = max(busy_until, now())
            loop.call_at(busy_until := starts + step_s, self._deliver, outputs)
            await asyncio.sleep(starts - now())

    def _deliver(self, outputs):
        for sequence, token in outputs:
            if not sequence.ended.done():
                sequence.unsent -= 1
                finish = None if sequence.unsent else "length"
                try:
                    sequence.sink(Delta(".", (token,), (), finish, sequence.cached))
                except Exception as error:
                    sequence.ended.set_exception(error)
                    continue
                sequence.cached = 0
                if finish:
                    sequence.ended.set_result(None)

    def _schedule(self):
        budget, outputs, context, position, may_admit = STEP_TOKENS, [], 0, 0, True
        while budget:
            if position == len(self.running) and not (may_admit and self._admit()):
                break
            sequence = self.running[position]
            count = min(len(sequence.ids) - sequence.read, budget) if sequence.left else 0
            if sequence.read + count > PAGE * len(sequence.pages) and not self._grow(
                sequence, count
            ):
                self.waiting.appendleft(victim := self.running[-1])
                self._free(victim)
                self.preemptions, may_admit = self.preemptions + 1, False
                continue
            position, budget, sequence.read = position + 1, budget - count, sequence.read + count
            context += sequence.read
            if count > 1:
                self._name_pages(sequence)
            if count and sequence.read == len(sequence.ids):
                sequence.ids.append(hash((sequence.ids[-1], sequence.read)) % 10**12)
                sequence.left -= 1
                outputs.append((sequence, sequence.ids[-1]))
        prefill_s = max(STEP_TOKENS - budget - position, 0) / PREFILL_TOKENS_PER_S
        return outputs, 0.008 + 3e-5 * position + prefill_s + context / CONTEXT_TOKENS_PER_S

    def _admit(self):
        if not self.waiting or len(self.running) >= self.slots:
            return False
        sequence, hits = self.waiting[0], []
        for name in map(sequence.name_page, range((len(sequence.ids) - 1) // PAGE)):
            if name not in self._users and name not in self._idle:
                break
            hits.append(name)
        needed = len(sequence.ids) // PAGE + 1 - sum(name in self._users for name in hits)
        if needed > self._unused + len(self._idle):
            return False
        for name in hits:
            self._idle.pop(name, None)
        self._users.update(hits)
        sequence.pages, sequence.read = hits, PAGE * len(hits)
        if sequence.cached is None:
            sequence.cached = sequence.read
        self.running.append(self.waiting.popleft())
        return True

    def _grow(self, sequence, count):
        needed = -(-(sequence.read + count) // PAGE) - len(sequence.pages)
        if needed > self._unused + len(self._idle):
            return False
        for _ in range(needed - self._unused):
            self._idle.popitem(last=False)
        self._unused = max(self._unused - needed, 0)
        sequence.pages += [None] * needed
        return True

    def _name_pages(self, sequence):
        for number in range(sequence.read // PAGE):
            name = sequence.pages[number] or sequence.name_page(number)
            if not (sequence.pages[number] or name in self._users or name in self._idle):
                sequence.pages[number], self._users[name] = name, 1

    def _free(self, sequence):
        self._name_pages(sequence)
        self.running.remove(sequence)
        for name in reversed(sequence.pages):
            if name is None:
                self._unused += 1
            elif (users := self._users.pop(name)) > 1:
                self._users[name] = users - 1
            else:
                self._idle[name] = None
        sequence.pages = []


class ScheduledReplica:
    """The scheduler on a paged engine. To a router it looks like Serve's `RunningReplica`."""

    node_id = availability_zone = None
    multiplexed_model_ids = frozenset()

    def __init__(self, name="0", slots=256, cache_tokens=160_000, most_held=1024, **settings):
        self.engine = PagedEngine(slots, cache_tokens)
        self.cache = CacheSize(cache_tokens, cache_tokens)
        model = ModelSettings(name="m", source="m", **settings)
        self.scheduler = ReplicaScheduler(model, slots, self.cache, most_held)
        self.replica_id, self.max_ongoing_requests = ReplicaID(name, simulator.DEPLOYMENT), slots
        self.routing_stats, self.calls = {}, 0
        self._prompts = RecentPrompts()
        self.recent = SimpleNamespace(get_routing_stats=self._report)

    async def write_reply(self, generation, sink):
        self._prompts.add(generation)
        self.calls += 1
        try:
            await self.scheduler.write_reply(self.engine.write_reply, generation, sink)
        finally:
            self.calls -= 1

    async def get_queue_len(self, *, deadline_s=0):
        return self.calls - self.scheduler.count_slotless()

    def _report(self):
        return self._prompts.get_routing_stats() | {"vacancy": self.scheduler.measure_vacancy()}


class RoutedIngress:
    """The real router in front of some replicas, and the real handling of their notices."""

    def __init__(self, replicas):
        self._ingress = simulator.Ingress(PrefixRouter, replicas)
        self.router = self._ingress.router
        self.has_vacancy, self.held = self.router.has_vacancy, 0

    def count_held(self, change):
        self.held += change

    async def write_reply(self, generation, sink):
        await follow_holds(self._call, self)(generation, sink)

    async def _call(self, generation, sink):
        metadata = RequestMetadata("", str(id(sink)), session_id=generation.request_id)
        request = PendingRequest([generation], {}, metadata, created_at=now())
        replica = await self.router._choose_replica_for_request(request)
        self.router.on_new_queue_len_info(replica.replica_id, await replica.get_queue_len() + 1)
        self.router.on_request_routed(request, replica.replica_id, None)
        try:
            await replica.write_reply(request.args[0], sink)
        finally:
            self.router.decrement_queue_len_cache(replica.replica_id)
