"""How busy vLLM is: its KV cache from a stat logger, and the prompts that wait for a token."""

import time
from collections.abc import Callable
from functools import partial
from statistics import fmean

from vllm.config import VllmConfig
from vllm.v1.metrics.loggers import StatLoggerBase
from vllm.v1.metrics.stats import SchedulerStats

from beamsplit.engines.protocol import EngineLoad


class LoadMeter:
    """Measures how busy vLLM is.

    vLLM's statistics count waiting requests but not their tokens, so those are counted here."""

    def __init__(self) -> None:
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

    def stat_logger(self, config: VllmConfig, engine_index: int) -> StatLoggerBase:
        """Makes a stat logger. vLLM calls this once for each data-parallel engine."""
        self._loggers.append(_KvCacheLogger(config, engine_index))
        return self._loggers[-1]

    def enqueue(self, tokens: int) -> Callable[[], object]:
        """Counts a prompt until the first call of the function that is returned."""
        self._queued[key := object()] = tokens
        return partial(self._queued.pop, key, 0)


class _KvCacheLogger(StatLoggerBase):
    def __init__(self, vllm_config: VllmConfig, engine_index: int = 0) -> None:
        self.usage = self.stepped_at = 0.0
        self.has_work = False

    def record(self, scheduler_stats: SchedulerStats | None, *_: object, **__: object) -> None:
        if scheduler_stats is not None:
            self.usage = scheduler_stats.kv_cache_usage
            self.stepped_at = time.monotonic()
            self.has_work = scheduler_stats.num_running_reqs > 0

    def log_engine_initialized(self) -> None:
        pass
