"""How busy vLLM is: its KV cache from a stat logger, and the prompts that wait for a token."""

import time
from collections.abc import Callable
from functools import partial
from statistics import fmean

from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import SchedulerStats

from beamsplit.engines.protocol import CacheSize, EngineLoad


class LoadMeter:
    """Measures how busy vLLM is.

    vLLM's statistics count waiting requests but not their tokens, so those are counted here."""

    def __init__(self) -> None:
        self.cache_size = CacheSize()
        self._queued: dict[object, int] = {}
        self._loggers: list[_KvCacheLogger] = []

    @property
    def load(self) -> EngineLoad:
        usage = fmean([logger.usage for logger in self._loggers] or [0])
        return EngineLoad(sum(self._queued.values()), usage)

    @property
    def steps(self) -> float | None:
        """When the slowest rank that has work last stepped, so that one hung rank stops the clock.

        It is None under `disable_log_stats`."""
        busy = [logger.stepped_at for logger in self._loggers if logger.has_work]
        return min(busy) if busy else max((each.stepped_at for each in self._loggers), default=None)

    def measure_cache(self, config: VllmConfig) -> None:
        """Call this once vLLM has started."""
        cache, ranks = config.cache_config, config.parallel_config.data_parallel_size
        self.cache_size.running_tokens = (cache.kv_cache_size_tokens or 0) * ranks
        if _keeps_prefixes(config) and config.kv_transfer_config is None:
            self.cache_size.kept_tokens = self.cache_size.running_tokens

    def stat_logger(self, config: VllmConfig, engine_index: int) -> StatLoggerBase:
        """Makes a stat logger. vLLM calls this once for each data-parallel engine."""
        self._loggers.append(_KvCacheLogger(config, self.cache_size))
        return self._loggers[-1]

    def enqueue(self, tokens: int) -> Callable[[], object]:
        """Counts a prompt until the first call of the function that is returned."""
        self._queued[key := object()] = tokens
        return partial(self._queued.pop, key, 0)


class _KvCacheLogger(StatLoggerBase):
    def __init__(self, vllm_config: VllmConfig, cache_size: CacheSize) -> None:
        self._config, self._cache_size = vllm_config, cache_size
        self.usage = self.stepped_at = 0.0
        self.has_work = False

    def record(self, scheduler_stats: SchedulerStats | None, *_: object, **__: object) -> None:
        if scheduler_stats is not None:
            self.usage = scheduler_stats.kv_cache_usage
            self.stepped_at = time.monotonic()
            self.has_work = scheduler_stats.num_running_reqs > 0
            # A connector that offloads to RAM reports its size once, with its first statistics.
            for tier in (scheduler_stats.kv_connector_stats or {}).get("info") or ():
                tokens, size = tier.get("cpu_kv_cache_size_tokens", ""), self._cache_size
                if tokens.isdigit() and _keeps_prefixes(self._config):
                    # The RAM holds copies of what the GPU holds.
                    size.kept_tokens = max(size.running_tokens, int(tokens))

    def log_engine_initialized(self) -> None:
        pass


def _keeps_prefixes(config: VllmConfig) -> bool:
    """vLLM spreads a conversation's turns over its data-parallel ranks, whatever they cache."""
    is_single = config.parallel_config.data_parallel_size == 1
    return is_single and bool(config.cache_config.enable_prefix_caching)
