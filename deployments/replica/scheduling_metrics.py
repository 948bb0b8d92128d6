"""Exports what a model replica's scheduler holds, pauses and finds in the cache."""

from ray.util.metrics import Counter, Gauge

from beamsplit.scheduling.scheduler import ReplicaScheduler


class SchedulingMetrics:
    def __init__(self, scheduler: ReplicaScheduler, model: str) -> None:
        self._scheduler, self._tags, keys = scheduler, {"model": model}, ("model",)
        self._held = Gauge("beamsplit_held_conversations", "Turns that wait for the cache.", keys)
        self._paused = Gauge("beamsplit_paused_replies", "Flex replies that wait to run.", keys)
        self._pauses = Counter("beamsplit_flex_pauses", "Times a flex reply gave way.", keys)
        self._tokens = Counter(
            "beamsplit_prefix_cache_tokens",
            "Prompt tokens, by cache hit or miss.",
            (*keys, "cache"),
        )

    def export(self) -> None:
        self._held.set(self._scheduler.held, self._tags)
        self._paused.set(self._scheduler.paused, self._tags)
        pauses, tokens = self._scheduler.take_counts()
        if pauses:
            self._pauses.inc(pauses, self._tags)
        for cache, count in (+tokens).items():
            self._tokens.inc(count, self._tags | {"cache": cache})
