"""Reports each request's usage to its trace, the console, the store, the metrics and the log."""

from collections.abc import Iterator
from contextlib import contextmanager

from beamsplit.admission.usage import UsageRecord
from beamsplit.metrics import Metrics
from beamsplit.telemetry.meter import Meter
from beamsplit.telemetry.recorder import Recorder
from beamsplit.telemetry.request_log import log_request
from beamsplit.telemetry.spans import trace_request


class Observer:
    def __init__(self, metrics: Metrics, recorder: Recorder, meter: Meter, has_teams: bool) -> None:
        self._meter = meter
        self._metrics, self._recorder, self._has_teams = metrics, recorder, has_teams

    @contextmanager
    def observe(self, usage: UsageRecord) -> Iterator[None]:
        with trace_request(usage):
            self._recorder.begin(usage)
            self._meter.begin(usage)
            try:
                yield
            finally:
                self._recorder.end(usage)
                self._meter.end(usage)
                if usage.is_counted:
                    self._count(usage)
                log_request(usage)

    def _count(self, usage: UsageRecord) -> None:
        metrics, tags = self._metrics, {"model": usage.model}
        counters = [(tags, metrics.requests, metrics.prompt_tokens, metrics.completion_tokens)]
        # A stranger belongs to no team.
        if self._has_teams and usage.status != 401:
            tags = {**tags, "team": usage.caller.team}
            tokens = metrics.team_prompt_tokens, metrics.team_completion_tokens
            counters.append((tags, metrics.team_requests, *tokens))
            if usage.first_token_s is not None:
                metrics.team_first_token.observe(usage.first_token_s, tags)
        for tags, requests, read, written in counters:
            requests.inc(1, {**tags, "status": str(usage.status)})
            # Ray's counters refuse to count 0.
            if usage.prompt_tokens:
                read.inc(usage.prompt_tokens, tags)
            if usage.completion_tokens:
                written.inc(usage.completion_tokens, tags)
