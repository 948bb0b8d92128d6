"""An engine's mean load, which its replica reports to the autoscaling policy."""

import asyncio
from collections import deque
from collections.abc import Callable
from statistics import fmean

from beamsplit.engines.protocol import Engine, EngineLoad
from beamsplit.runtime.loops import start_loop

SAMPLE_S = 0.1
# Serve stops asking if a deployment's autoscaling is turned off.
MOST_SAMPLES = 600


class LoadAverage:
    """Samples the load often, since Serve asks only every ten seconds and one reading is noisy."""

    def __init__(self, engine: Engine) -> None:
        self.read_cache_demand: Callable[[], float] = lambda: 0
        """An engine counts only its running replies. The demand adds idle and held turns."""
        self._samples: deque[EngineLoad] = deque(maxlen=MOST_SAMPLES)
        self._engine = engine
        start_loop(self._sample)

    def take(self) -> dict[str, float]:
        """Returns the means since the last call, or nothing for an engine that has no `load`."""
        samples = list(self._samples)
        self._samples.clear()
        if not samples:
            return {}
        return {
            "queued_tokens": fmean(load.queued_tokens for load in samples),
            "kv_cache_usage": fmean(load.kv_cache_usage for load in samples),
        }

    async def _sample(self) -> None:
        while isinstance(load := getattr(self._engine, "load", None), EngineLoad):
            usage = max(load.kv_cache_usage, self.read_cache_demand())
            self._samples.append(EngineLoad(load.queued_tokens, usage))
            await asyncio.sleep(SAMPLE_S)
