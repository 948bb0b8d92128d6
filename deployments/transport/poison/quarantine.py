"""Finds the request that crashes replicas, and has every ingress refuse it for a while.

Every request that loses its replica is a suspect. Its next replica puts it on trial, one suspect at
a time (`replica.trials`). If that replica is lost too, the suspect on trial is the culprit and the
others are bystanders. Requests are known by their content, so sending one again hides nothing.
"""

import asyncio
import hashlib
import logging
import sys
import time
from array import array
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

from cachetools import TTLCache

from beamsplit.errors import HandedOver, InvalidRequest, ReplicaLost
from beamsplit.generation import Generation, PoolingInput, Retry
from beamsplit.media.cache import SingleFlight
from beamsplit.runtime.loops import start_loop
from beamsplit.runtime.refresh import Refresher
from deployments.transport import liveness
from deployments.transport.poison.verdicts import Verdicts

logger = logging.getLogger(__name__)

REFUSE_S = 600
MOST_SUSPECTS = 65_536
# After their first tokens, all the suspects on a replica share this much time on trial. A stream
# goes on from where it was cut, so it needs only a few tokens to pass the point of a crash.
TRIAL_S, TRIAL_TOKENS = 5, 16
# Each further loss that has no culprit makes the next trial this many times as long.
TRIAL_GROWTH = 4
# While replicas are being lost, what the other ingresses have found is read this often.
FRESH_S = 0.25
HEAD_NODE_S = 2
# A connection breaks at once, but only a ping shows that its replica is gone.
DEATH_S = 2 * liveness.PING_GAP_S + liveness.SILENT_TICKS * liveness.TICK_S

Work = Generation | Sequence[PoolingInput]
T = TypeVar("T")


class Suspicion(NamedTuple):
    left: tuple[str, ...] = ()
    """The replicas that failed the request or handed it over, oldest first."""
    losses: int = 0
    """How many of them were lost with no known culprit."""


class Quarantine:
    def __init__(self, verdicts: Verdicts) -> None:
        self._verdicts = verdicts
        self._suspects: TTLCache[str, list[Suspicion]] = TTLCache(MOST_SUSPECTS, REFUSE_S)
        """The losses whose requests have yet to make their next attempt."""
        self._refused: dict[str, float] = {}
        """When each culprit may be sent again."""
        self._shared: dict[str, float] = {}
        """The suspects that gave up before a verdict, which every ingress knows of."""
        self._refresher = Refresher(self._read_verdicts)
        self._has_asked = False
        self._judging: SingleFlight[str] = SingleFlight()

    @asynccontextmanager
    async def screen(
        self, model: str, work: Work, request_id: str, resumes: bool = False
    ) -> AsyncIterator[Retry | None]:
        """Make one attempt inside this, and send the replica what it yields."""
        key = make_key(model, work) if self._suspects else ""
        suspicion = self._take_suspicion(key)
        try:
            await self._refresh()
            key = key or (make_key(model, work) if self._refused or self._shared else "")
            if self._refused.get(key, 0) > time.time():
                raise self._explain_refusal(model, key, request_id)
            if key in self._shared and not suspicion.losses:
                suspicion = suspicion._replace(losses=1)
            yield _plan_retry(key, suspicion, resumes)
        except ReplicaLost as loss:
            key = key or make_key(model, work)
            if await self._investigate(key, suspicion, loss):
                await self._convict(model, key, request_id)
                raise self._explain_refusal(model, key, request_id) from None
            raise
        except BaseException:
            # Its client may send it again, and to another ingress.
            if suspicion.losses and key not in self._shared and key not in self._refused:
                self._shared[key] = until = time.time() + REFUSE_S
                start_loop(_ask_head_node, self._verdicts.add, "suspect", key, until)
            raise
        if self._shared.pop(key, None):
            start_loop(_ask_head_node, self._verdicts.remove, "suspect", key)

    def _take_suspicion(self, key: str) -> Suspicion:
        """Each loss is taken up by one next attempt, so equal requests are not suspects too."""
        if not (waiting := self._suspects.get(key)):
            return Suspicion()
        if len(waiting) == 1:
            del self._suspects[key]
        return waiting.pop()

    async def _investigate(self, key: str, before: Suspicion, loss: ReplicaLost) -> bool:
        """Returns whether the request caused the loss. If not, notes it for the next attempt."""
        culprit, is_planned = "", isinstance(loss, HandedOver)
        if loss.replica and not is_planned:
            find = partial(self._find_culprit, loss.replica)
            culprit = await self._judging.join(loss.replica, find)
        if culprit != key:
            loss.is_blameless = is_planned or bool(culprit)
            counts = not loss.is_blameless and (loss.was_taken or not before.losses)
            after = Suspicion((*before.left, loss.replica), before.losses + counts)
            self._suspects.setdefault(key, []).append(after)
        return culprit == key

    async def _find_culprit(self, replica: str) -> str:
        """Returns the key of the suspect that was on trial when the replica died, if any."""
        read = partial(_ask_head_node, self._verdicts.read_trial, replica)
        deadline = asyncio.get_running_loop().time() + DEATH_S
        suspect = await read()
        while suspect and not liveness.is_lost(replica):
            await asyncio.sleep(FRESH_S)
            # A replica that goes on to another trial is alive.
            if await read() != suspect or asyncio.get_running_loop().time() > deadline:
                return ""
        return suspect or ""

    async def _convict(self, model: str, key: str, request_id: str) -> None:
        logger.error(
            "Request %r crashed two replicas of %r. It is refused for %d s.",
            *(request_id, model, REFUSE_S),
        )
        self._refused[key] = until = time.time() + REFUSE_S
        await asyncio.shield(_ask_head_node(self._verdicts.add, "refused", key, until))
        # By then every ingress has seen a replica die, and so reads the verdicts before it sends.
        await asyncio.sleep(liveness.PING_GAP_S + FRESH_S)

    def _explain_refusal(self, model: str, key: str, request_id: str) -> InvalidRequest:
        left_s = max(0, self._refused.get(key, 0) - time.time())
        problem = (
            f"crashed twice while it ran this request, so it refuses it for {left_s:.0f} s more. "
            f"Change the request, and report its id, {request_id!r}."
        )
        return InvalidRequest(problem, code="poison_request").about(model)

    async def _refresh(self) -> None:
        """Reads what the other ingresses have found. In calm times there is nothing to read."""
        is_calm = self._has_asked and not (self._refused or self._shared)
        if is_calm and time.monotonic() > liveness.Watch.last_loss_at + REFUSE_S:
            return
        self._has_asked = True
        # A head node that is away holds requests up only briefly, and only once.
        await self._refresher.refresh(FRESH_S, FRESH_S)

    async def _read_verdicts(self) -> None:
        with suppress(Exception):
            found = await asyncio.to_thread(self._verdicts.read)
            kept = {key: until for key, until in self._refused.items() if until > time.time()}
            self._refused, self._shared = kept | found["refused"], found["suspect"]


def make_key(model: str, work: Work) -> str:
    """Hashes all that the engine is given, except what differs between a request's attempts."""
    summed = hashlib.blake2b(model.encode(), digest_size=16)
    if isinstance(work, Generation):
        sampling = replace(work.sampling, seed=None, max_tokens=0)
        digests = [item.digest for item in work.media]
        summed.update(ascii((work.adapter, work.prompt, work.grammar, sampling, digests)).encode())
        summed.update(array("q", work.token_ids))
    else:
        for item in work:
            summed.update(ascii((item.tokens, item.image and item.image.digest)).encode())
            summed.update(array("q", item.token_ids))
    return summed.hexdigest()


def _plan_retry(key: str, suspicion: Suspicion, resumes: bool) -> Retry | None:
    if not suspicion.losses:
        return Retry(suspicion.left) if suspicion.left else None
    scale = TRIAL_GROWTH ** min(suspicion.losses - 1, 2)
    tokens = TRIAL_TOKENS * scale if resumes else sys.maxsize
    return Retry(suspicion.left, key, TRIAL_S * scale, tokens)


async def _ask_head_node(call: Callable[..., T], *arguments: object) -> T | None:
    """Returns None if the head node is away, since failover must not depend on it."""
    with suppress(Exception):
        return await asyncio.wait_for(asyncio.to_thread(call, *arguments), HEAD_NODE_S)
    return None
