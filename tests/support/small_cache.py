"""The scripted engine, which says that its KV cache is small."""

from beamsplit.engines.protocol import CacheSize, EngineLoad
from tests.scripted import ScriptedEngine

ENGINE = "tests.support.small_cache:SmallCacheEngine"
CACHE_TOKENS = 10_000


class SmallCacheEngine(ScriptedEngine):
    cache_size = CacheSize(CACHE_TOKENS, CACHE_TOKENS)
    load = EngineLoad()
