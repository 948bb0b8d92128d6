"""Silent replicas behind the real routers, in virtual time."""

import asyncio
from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from ray.exceptions import ActorDiedError, ActorUnavailableError
from ray.serve._private.common import RequestMetadata
from ray.serve.config import RequestRouterConfig
from ray.serve.request_router import PendingRequest

from beamsplit.admission.states import ModelState
from beamsplit.generation import Generation, Sampling
from beamsplit.settings import parse_settings
from benchmarks.simulator import PREFILL_TOKENS_PER_S, Ingress, Replica, run_in_virtual_time
from deployments.replica.options import MEDIA_ROUTER, MODEL_ROUTER
from deployments.transport.calls import OpenCalls
from deployments.transport.liveness import NotTaken, get_watch, is_silent
from deployments.transport.prefix_router import PrefixRouter
from deployments.transport.router import AffinityRouter
from tests.scripted import scripted_model

NOTICE_S = 15


class Failing(Replica):
    def __init__(self, name):
        super().__init__(name)
        self.awake, self.error = asyncio.Event(), None
        self.awake.set()

    async def get_queue_len(self, *, deadline_s):
        await self.awake.wait()
        if self.error:
            raise self.error
        return await super().get_queue_len(deadline_s=deadline_s)

    async def generate(self, generation):
        await self.awake.wait()
        return await super().generate(generation)


def prompt(tokens=1000):
    return Generation("", (7,) * tokens, Sampling(1))


@pytest.fixture
def calls():
    settings = parse_settings({"models": [scripted_model()], "ingress": {"replica_wait_s": 3600}})
    cluster = SimpleNamespace(application="", get_state=lambda name: ModelState("ready"))
    return OpenCalls(settings, cluster)


@pytest.mark.parametrize("router", [MEDIA_ROUTER, MODEL_ROUTER], ids=["media", "model"])
def test_a_frozen_replica_gives_up_its_calls_and_gets_none_until_it_wakes(calls, router):
    async def story():
        replicas = [Failing("a"), Failing("b")]
        as_loaded = RequestRouterConfig(**router).get_request_router_class()
        ingress, loop = Ingress(as_loaded, replicas), asyncio.get_running_loop()

        async def ask():
            async with calls.wait_for("model"):
                await ingress.ask(prompt(), "key")

        await ask()
        other, home = sorted(replicas, key=lambda replica: replica.prompt_tokens)
        home.awake.clear()
        frozen_at = loop.time()
        with pytest.raises(ConnectionError):
            await ask()
        assert loop.time() - frozen_at < NOTICE_S
        await ask()
        assert other.prompt_tokens

        home.awake.set()
        other.awake.clear()
        await asyncio.sleep(NOTICE_S)
        await ask()
        assert home.prompt_tokens == 2000

    run_in_virtual_time(story())


def test_a_prefill_of_a_minute_is_not_silence(calls):
    async def story():
        ingress = Ingress(PrefixRouter, [Failing("a")])
        async with calls.wait_for("model"):
            assert await ingress.ask(prompt(60 * PREFILL_TOKENS_PER_S), "key") >= 60

    run_in_virtual_time(story())


def test_a_draining_replica_is_watched_until_it_dies():
    async def story():
        replica = Failing("a")
        router = Ingress(AffinityRouter, [replica]).router
        await asyncio.sleep(0.1)
        router.update_replicas([])
        replica.error = ActorUnavailableError("Cut off.", None)
        await asyncio.sleep(NOTICE_S)
        assert is_silent("a")
        replica.error = ActorDiedError()
        await asyncio.sleep(NOTICE_S)
        assert get_watch("a") is None

    run_in_virtual_time(story())


@pytest.mark.parametrize("failure", ["died", "unavailable", None])
def test_serve_may_send_a_call_again_after_a_refusal_but_not_after_a_death(calls, failure):
    async def story():
        router = Ingress(PrefixRouter, [Failing("a"), Failing("b")]).router
        request = PendingRequest([prompt()], {}, RequestMetadata("id", "id", session_id="key"))
        async with calls.wait_for("model") as destination:
            chosen = (await router._choose_replica_for_request(request)).replica_id
            if failure:
                getattr(router, f"on_replica_actor_{failure}")(chosen)
            with pytest.raises(NotTaken) if failure else nullcontext():
                await router._choose_replica_for_request(request, is_retry=True)
            assert not failure or destination.replica == chosen.unique_id

    run_in_virtual_time(story())
