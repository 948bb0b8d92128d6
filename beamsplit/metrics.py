"""What the ingress measures. Ray exports each name to Prometheus with `ray_` in front."""

from collections.abc import Callable
from typing import Protocol

SECONDS = [0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120]


class Counter(Protocol):
    def inc(self, value: float, tags: dict[str, str]) -> None: ...


class Histogram(Protocol):
    def observe(self, value: float, tags: dict[str, str]) -> None: ...


class Metrics:
    def __init__(
        self, counter: Callable[..., Counter], histogram: Callable[..., Histogram]
    ) -> None:
        def count(name: str, description: str, *tags: str) -> Counter:
            return counter(f"beamsplit_{name}", description, tag_keys=("model", *tags))

        def seconds(name: str, description: str, *tags: str) -> Histogram:
            return histogram(
                f"beamsplit_{name}_seconds",
                description,
                boundaries=SECONDS,
                tag_keys=("model", *tags),
            )

        self.requests = count("requests", "Requests by HTTP status; 499 is a hang-up.", "status")
        self.prompt_tokens = count("prompt_tokens", "Tokens read, images included.")
        self.completion_tokens = count("completion_tokens", "Tokens generated.")
        self.media_parts = count("media_parts", "Images and clips, by cache hit or miss.", "cache")
        self.failovers = count("failovers", "Work that moved on from a lost replica.")
        self.first_token = seconds("time_to_first_token", "From arrival to the first token.")
        self.token_gap = seconds("token_gap", "Time between a stream's tokens.")
        self.queue = seconds("queue", "Waiting for a model replica to take the request.")
        self.media = seconds("media", "Preparing one image or clip.")

        self.refused_files = counter(
            "beamsplit_refused_file_reads",
            "Readings of a key file or a teams file that is refused.",
            tag_keys=("file",),
        )
        self.batches = counter("beamsplit_batches", "Batches that ended.", tag_keys=("status",))
        self.batch_lines = counter(
            "beamsplit_batch_lines", "Lines of batches, by outcome.", tag_keys=("team", "outcome")
        )
        self.route_requests = count("route_requests", "Replies through a route.", "route", "role")
        self.team_requests = count("team_requests", "Requests by HTTP status.", "team", "status")
        self.team_prompt_tokens = count("team_prompt_tokens", "Tokens read.", "team")
        self.team_completion_tokens = count("team_completion_tokens", "Tokens generated.", "team")
        self.team_refusals = count("team_refusals", "Requests over a limit.", "team", "limit")
        self.team_first_token = seconds("team_time_to_first_token", "Of streams.", "team")
        self.team_queue = seconds("team_queue", "Waiting in a model's fair queue.", "team")
