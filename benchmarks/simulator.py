"""Simulated model replicas, and the calls that Serve's handle makes to a real router."""

import asyncio
import itertools
import selectors
from collections import OrderedDict
from collections.abc import Coroutine
from typing import Any, TypeVar

from ray.serve._private.common import DeploymentHandleSource, DeploymentID, RequestMetadata
from ray.serve.request_router import PendingRequest, ReplicaID

from beamsplit.generation import Generation
from beamsplit.scheduling.prefixes import RecentPrompts
from deployments.replica.options import MAX_BACKOFF_S, REPORT_PERIOD_S

SLOTS = 32
PREFILL_TOKENS_PER_S = 10_000
DECODE_S = 0.02
CACHE_TOKENS = 400_000
PAGE_TOKENS = 128
ROUND_TRIP_S = 0.002
# A report goes through Serve's controller, which takes a few turns of its loop.
REPORT_DELAY_S = 0.3

DEPLOYMENT = DeploymentID("model", "simulation")
Result = TypeVar("Result")
_request_ids = map(str, itertools.count())


class Replica:
    """Prefills one prompt at a time, less what its LRU cache holds, and decodes in every slot.

    To a router it looks like Serve's `RunningReplica`."""

    max_ongoing_requests = SLOTS
    node_id = availability_zone = None
    multiplexed_model_ids: frozenset[str] = frozenset()

    def __init__(self, name: str) -> None:
        self.replica_id = ReplicaID(name, DEPLOYMENT)
        self.routing_stats: dict[str, Any] = {}
        self.recent = RecentPrompts()
        self.ongoing = self.prompt_tokens = self.cached_tokens = 0
        self._cache: OrderedDict[int, None] = OrderedDict()
        self._prefilling = asyncio.Lock()

    async def get_queue_len(self, *, deadline_s: float) -> int:
        await asyncio.sleep(ROUND_TRIP_S)
        return self.ongoing

    async def generate(self, generation: Generation) -> float:
        """Returns the time of the first token, once the reply has ended."""
        self.recent.add(generation)
        ids = generation.token_ids
        # The sessions' tokens are random, so four of them identify a page.
        ends = range(PAGE_TOKENS, len(ids) + 1, PAGE_TOKENS)
        pages = [hash((end, ids[end - 4 : end])) for end in ends]
        async with self._prefilling:
            cached = PAGE_TOKENS * len(list(itertools.takewhile(self._cache.__contains__, pages)))
            self.prompt_tokens += len(ids)
            self.cached_tokens += cached
            await asyncio.sleep((len(ids) - cached) / PREFILL_TOKENS_PER_S)
            self._keep(pages)
        first_token_at = asyncio.get_running_loop().time() + DECODE_S
        await asyncio.sleep(generation.sampling.max_tokens * DECODE_S)
        return first_token_at

    def _keep(self, pages: list[int]) -> None:
        """As in vLLM, the end of a prompt is evicted before its start."""
        for page in reversed(pages):
            self._cache[page] = None
            self._cache.move_to_end(page)
        while len(self._cache) > CACHE_TOKENS // PAGE_TOKENS:
            self._cache.popitem(last=False)


class Ingress:
    """One ingress replica's router, driven as Serve's `AsyncioRouter` drives it."""

    def __init__(self, router_class: type, replicas: list[Replica]) -> None:
        self._loop = asyncio.get_running_loop()
        self.router = router_class(
            deployment_id=DEPLOYMENT,
            handle_source=DeploymentHandleSource.REPLICA,
            use_replica_queue_len_cache=True,
            get_curr_time_s=self._loop.time,
            max_backoff_s=MAX_BACKOFF_S,
        )
        self.router.initialize_state()
        self.router.update_replicas(replicas)
        self._reporting = asyncio.create_task(self._relay_reports(replicas))

    async def ask(self, generation: Generation, affinity: str) -> float:
        """Returns the seconds to the first token, once the reply has ended."""
        asked, router, name = self._loop.time(), self.router, next(_request_ids)
        metadata = RequestMetadata(name, name, session_id=affinity)
        request = PendingRequest([generation], {}, metadata, created_at=asked)
        for attempt in itertools.count():
            replica = await router._choose_replica_for_request(request, is_retry=attempt > 0)
            router.on_send_request(replica.replica_id)
            await asyncio.sleep(ROUND_TRIP_S)
            accepted = replica.ongoing < replica.max_ongoing_requests
            replica.ongoing += accepted
            router.on_new_queue_len_info(replica.replica_id, replica.ongoing)
            if accepted:
                break
        router.on_request_routed(request, replica.replica_id, None)
        first_token_at: float = await replica.generate(request.args[0])
        replica.ongoing -= 1
        router.decrement_queue_len_cache(replica.replica_id)
        return first_token_at - asked

    async def _relay_reports(self, replicas: list[Replica]) -> None:
        while True:
            await asyncio.sleep(REPORT_PERIOD_S - REPORT_DELAY_S)
            reports = [replica.recent.get_routing_stats() for replica in replicas]
            await asyncio.sleep(REPORT_DELAY_S)
            for replica, report in zip(replicas, reports, strict=True):
                replica.routing_stats = report
            self.router.update_replicas(replicas)


class _SkippingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[Any]:
        self.now += timeout or 0
        return []


class _VirtualLoop(asyncio.SelectorEventLoop):
    """Its clock jumps to the next timer instead of waiting for it."""

    def __init__(self) -> None:
        self._clock = _SkippingSelector()
        super().__init__(self._clock)

    def time(self) -> float:
        return self._clock.now


def run_in_virtual_time(main: Coroutine[Any, Any, Result]) -> Result:
    with asyncio.Runner(loop_factory=_VirtualLoop) as runner:
        return runner.run(main)
