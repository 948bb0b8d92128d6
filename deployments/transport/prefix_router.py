"""Sends a prompt to the model replica where it costs least: what is not cached, plus the load.

A replica that would hold the turn costs more. Flex work goes to the free slots."""

import asyncio
import math
from collections import defaultdict, deque
from dataclasses import dataclass, field, replace
from weakref import WeakValueDictionary

from ray.serve.request_router import PendingRequest, ReplicaID, RunningReplica

from beamsplit.generation import Generation
from beamsplit.scheduling.prefixes import BLOCK_TOKENS, PrefixIndex, split_into_blocks
from beamsplit.scheduling.scheduler import Vacancy
from deployments.internals.routers import replace_first_argument
from deployments.transport.router import AffinityRouter, pick_favourite

# Decoding beside a request delays a prompt far less than prefilling it would. So a running
# request counts as this share of its tokens.
RUNNING_SHARE = 1 / 32
# A router does not see first tokens, so it takes the prompts that it sent to drain at this pace.
PREFILL_HALF_LIFE_S = 1.0
# Until a report arrives, only the affinity key says where another router sent the last turn.
# Its replica is credited with this share of the tokens that no replica is known to hold.
FAVOURITE_SHARE = 1 / 4
# The weight of the newest prompt in a replica's mean prompt length.
NEWEST_SHARE = 1 / 8
# A prefix is as popular as the number of these latest requests whose longest match it was.
RECENT_REQUESTS = 256
MOST_SHARERS = 16
# A new token for which a replica's cache has no space counts as this many more.
HOLD_COST = 8
# What a router has sent counts against a replica's vacancy, until a report will have included it.
CLAIM_HALF_LIFE_S = 1.0
# For a replica that has not reported yet.
UNKNOWN_VACANCY = Vacancy(math.inf, 0)


@dataclass
class ReplicaState:
    """What one router knows about one replica."""

    index: PrefixIndex = field(default_factory=PrefixIndex)
    mean_tokens: float = 0
    reported: Vacancy = UNKNOWN_VACANCY
    _prefill_tokens: float = 0
    _sent_at: float = 0
    _claimed: tuple[float, float] = (0, 0)
    _claimed_at: float = 0

    def estimate_vacancy(self, now: float) -> Vacancy:
        tokens, flex_slots = self._decay_claims(now)
        return Vacancy(self.reported.tokens - tokens, self.reported.flex_slots - flex_slots)

    def claim(self, tokens: int, flex_slots: int, now: float) -> None:
        before = self._decay_claims(now)
        self._claimed = before.tokens + tokens, before.flex_slots + flex_slots
        self._claimed_at = now

    def _decay_claims(self, now: float) -> Vacancy:
        share = 0.5 ** ((now - self._claimed_at) / CLAIM_HALF_LIFE_S)
        return Vacancy(*(share * claimed for claimed in self._claimed))

    def estimate_prefill_tokens(self, now: float) -> float:
        return float(self._prefill_tokens * 0.5 ** ((now - self._sent_at) / PREFILL_HALF_LIFE_S))

    def expect(self, tokens: int, cached: int, now: float) -> None:
        # Cached tokens count a little too: Serve counts a burst's requests only after routing all.
        work = tokens - cached + RUNNING_SHARE * cached
        self._prefill_tokens, self._sent_at = self.estimate_prefill_tokens(now) + work, now
        self.mean_tokens += (tokens - self.mean_tokens) * (NEWEST_SHARE if self.mean_tokens else 1)

    def fall_idle(self) -> None:
        self._prefill_tokens = 0


class PrefixRouter(AffinityRouter):
    """Routes by cached prefix. The ingresses' routers agree, as replicas report what they hold."""

    def initialize_state(self, **_: object) -> None:
        self._states: defaultdict[ReplicaID, ReplicaState] = defaultdict(ReplicaState)
        self._matched: deque[int | None] = deque(maxlen=RECENT_REQUESTS)

    def use_replicas(self, replicas: list[RunningReplica]) -> None:
        super().use_replicas(replicas)
        for gone in self._states.keys() - self.curr_replicas.keys():
            del self._states[gone]
        for replica in replicas:
            state, stats = self._states[replica.replica_id], replica.routing_stats
            state.index.add(stats.get("blocks", ()))
            state.reported = Vacancy(*stats.get("vacancy", UNKNOWN_VACANCY))
            _routers[replica.replica_id.deployment_id.name] = self

    def has_vacancy(self, generation: Generation) -> bool:
        """Whether a reply that is held could start at once on another replica."""
        if generation.has_siblings:
            return False
        now = asyncio.get_running_loop().time()
        vacancies = [
            state.estimate_vacancy(now)
            for state in self._states.values()
            if state.reported != UNKNOWN_VACANCY
        ]
        if generation.tier == "flex":
            return any(vacancy.flex_slots >= 1 for vacancy in vacancies)
        return any(vacancy.tokens >= generation.prompt_tokens for vacancy in vacancies)

    async def choose_replicas(
        self,
        candidate_replicas: list[RunningReplica],
        pending_request: PendingRequest | None = None,
    ) -> list[list[RunningReplica]]:
        candidate_replicas = self.narrow(candidate_replicas, pending_request)
        generation = pending_request and _get_generation(pending_request)
        # A prompt shorter than a block has no prefix to look up, so its affinity key decides.
        # So it does for a request's several choices, which could otherwise crash several replicas.
        is_short = (
            not generation
            or (generation.prompt_tokens < BLOCK_TOKENS and generation.tier != "flex")
            or generation.has_siblings
        )
        if not (pending_request and generation) or is_short or len(candidate_replicas) < 2:
            return await super().choose_replicas(candidate_replicas, pending_request)
        pending_request.routing_context.should_backoff = True
        # Serve asks again while every replica is full, so the blocks are kept with the request.
        is_new = generation.blocks is None
        blocks = split_into_blocks(generation) if generation.blocks is None else generation.blocks
        tokens, now = generation.prompt_tokens, asyncio.get_running_loop().time()
        states = {replica: self._states[replica.replica_id] for replica in candidate_replicas}
        cached = {
            replica: state.index.count_cached_tokens(blocks) for replica, state in states.items()
        }
        longest = max(cached.values())
        prefix = next((key for key in reversed(blocks) if blocks[key] == longest), None)
        # Many prompts will gain from another copy of a popular prefix, so they share its cost.
        sharers = min(1 + self._matched.count(prefix), MOST_SHARERS)
        vacancies = {replica: state.estimate_vacancy(now) for replica, state in states.items()}
        if generation.tier == "flex":
            # A prefix is copied to another replica only for many prompts, or once one has waited.
            stays = sharers < MOST_SHARERS and not generation.held_s
            costs = {r: -v.flex_slots - stays * cached[r] for r, v in vacancies.items()}
        elif generation.held_s:
            costs = {replica: -vacancy.tokens for replica, vacancy in vacancies.items()}
        else:
            costs = {
                replica: (longest - cached[replica]) / sharers
                + state.estimate_prefill_tokens(now)
                + RUNNING_SHARE * self._get_load(replica) * (state.mean_tokens or tokens)
                + HOLD_COST * max(tokens - cached[replica] - max(vacancies[replica].tokens, 0), 0)
                for replica, state in states.items()
            }
            favourite = pick_favourite(pending_request.metadata.session_id, candidate_replicas)
            costs[favourite] -= FAVOURITE_SHARE * (tokens - longest)
        best, *others = sorted(costs, key=costs.__getitem__)
        if is_new:
            replace_first_argument(pending_request, replace(generation, blocks=blocks))
            self._matched.append(prefix)
            # This is counted before it is sent, so that the rest of a burst goes elsewhere.
            if generation.tier == "flex":
                states[best].claim(0, 1, now)
            else:
                states[best].claim(tokens - (0 if generation.held_s else cached[best]), 0, now)
                states[best].expect(tokens, cached[best], now)
        return [[best], self.select_available_replicas(others)[:1], candidate_replicas]

    def on_request_routed(
        self, pending_request: PendingRequest, replica_id: ReplicaID, result: object
    ) -> None:
        generation = _get_generation(pending_request)
        if generation and generation.blocks and (state := self._states.get(replica_id)):
            state.index.add(generation.blocks)

    def decrement_queue_len_cache(self, replica_id: ReplicaID) -> None:
        """Serve calls this when a reply ends."""
        super().decrement_queue_len_cache(replica_id)
        state = self._states.get(replica_id)
        # Otherwise a short conversation's finished turn would push its next one away.
        if state and not self.replica_queue_len_cache.get(replica_id):
            state.fall_idle()


# Serve makes the routers, so they and the rest of the ingress meet here.
_routers: WeakValueDictionary[str, PrefixRouter] = WeakValueDictionary()


def has_vacancy(model: str, generation: Generation) -> bool:
    return (router := _routers.get(model)) is not None and router.has_vacancy(generation)


def _get_generation(request: PendingRequest) -> Generation | None:
    return request.args[0] if request.args and isinstance(request.args[0], Generation) else None
