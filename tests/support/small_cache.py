"""The scripted engine, which says that its KV cache is small."""

from contextlib import aclosing
from dataclasses import replace

from beamsplit.engines.protocol import CacheSize, EngineLoad
from tests.scripted import ScriptedEngine

ENGINE = "tests.support.small_cache:SmallCacheEngine"
REMEMBERING_ENGINE = "tests.support.small_cache:RememberingEngine"
CACHE_TOKENS = 10_000


class SmallCacheEngine(ScriptedEngine):
    cache_size = CacheSize(CACHE_TOKENS, CACHE_TOKENS)
    load = EngineLoad()


class RememberingEngine(SmallCacheEngine):
    """Reports a prompt as cached if it is the same as the last one."""

    last_prompt = ()

    async def generate(self, generation):
        prompt = tuple(generation.token_ids)
        cached_tokens = len(prompt) if prompt == self.last_prompt else 0
        self.last_prompt = prompt
        async with aclosing(super().generate(generation)) as deltas:
            async for delta in deltas:
                yield replace(delta, cached_tokens=cached_tokens)
