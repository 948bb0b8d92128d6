"""An engine's mean load, which its replica reports to the autoscaling policy."""

import asyncio
from collections import deque
from statistics import fmean

from beamsplit.engines.protocol import Engine, EngineLoad

SAMPLE_S = 0.1
# Serve stops asking if a deployment's autoscaling is turned off.
MOST_SAMPLES = 600


class LoadAverage:
    """Serve asks every ten seconds, and one reading of a queue of prompts is mostly chance."""

    def __init__(self, engine: Engine) -> None:
        self._samples: deque[EngineLoad] = deque(maxlen=MOST_SAMPLES)
        self._sampling = asyncio.create_task(self._sample(engine))

    def take(self) -> dict[str, float]:
        """The means since the last call. An engine that has no `load` has none."""
        samples = list(self._samples)
        self._samples.clear()
        if not samples:
            return {}
        return {
            "queued_tokens": fmean(load.queued_tokens for load in samples),
            "kv_cache_usage": fmean(load.kv_cache_usage for load in samples),
        }

    async def _sample(self, engine: Engine) -> None:
        while isinstance(load := getattr(engine, "load", None), EngineLoad):
            self._samples.append(load)
            await asyncio.sleep(SAMPLE_S)
