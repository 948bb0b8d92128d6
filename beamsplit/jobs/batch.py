"""A batch as it is stored, and what each protocol says of its lines."""

import time
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar, Literal, Self

from msgspec import Struct
from msgspec.structs import replace

from beamsplit.errors import ApiError
from beamsplit.jobs.lines import BatchLine, LineEntry, Problem
from beamsplit.jobs.worker import Jobs
from beamsplit.pipeline.lifetime import Lifetime
from beamsplit.settings import IngressSettings

WINDOW_S = 24 * 3600
KEPT_S = 30 * 24 * 3600

BatchStatus = Literal[
    "validating",
    "in_progress",
    "finalizing",
    "cancelling",
    "completed",
    "failed",
    "expired",
    "cancelled",
]
Unfinished = Literal["cancelled", "expired"]
Outcome = bytes | ApiError | Unfinished
"""A line's reply as JSON, or why it has none."""


class Batch(Struct, frozen=True):
    endpoint: str
    team: str
    owner: str
    """`Caller.owner` with all of its lines, so that a request can read what its sender could."""
    created_at: float
    expires_at: float
    input_file_id: str = ""
    metadata: dict[str, str] | None = None
    output_ttl_s: int = KEPT_S
    status: BatchStatus = "validating"
    reached: dict[str, float] = {}
    """When it took each later status."""
    problems: tuple[Problem, ...] = ()
    model: str | None = None
    """None until its lines have been read, and empty if they name several."""
    total: int = 0
    succeeded: int = 0
    errored: int = 0
    unfinished: int = 0
    """The lines that had no reply when it was cancelled or expired."""
    result_bytes: int = 0
    tokens: dict[str, int] = {}
    output_file_id: str | None = None
    error_file_id: str | None = None

    @property
    def has_ended(self) -> bool:
        return self.status in ("completed", "failed", "expired", "cancelled")

    @property
    def must_stop(self) -> bool:
        return self.status in ("cancelling", "finalizing") or time.time() > self.expires_at

    def advance(self, status: BatchStatus, *only_from: BatchStatus) -> Self:
        if only_from and self.status not in only_from:
            return self
        return replace(self, status=status, reached=self.reached | {status: time.time()})

    def cancel(self) -> Self:
        return self.advance("cancelling", "validating", "in_progress")

    def fail(self, problems: Sequence[Problem]) -> Self:
        """A failed batch has no files of results, so it counts none."""
        return replace(self.advance("failed"), problems=tuple(problems), succeeded=0, errored=0)


class BatchFormat(ABC):
    most_lines: ClassVar[int]
    results_kind: ClassVar[str]
    """The kind of record that holds a file of results."""

    @abstractmethod
    def parse_line(self, endpoint: str, limits: IngressSettings, data: bytes) -> BatchLine:
        """Checks all but the request itself, or raises `InvalidRequest`. This blocks."""

    @abstractmethod
    async def answer(self, endpoint: str, data: bytes, jobs: Jobs, lifetime: Lifetime) -> bytes:
        """Runs a line's request, and gives the reply as JSON. It raises only `ApiError`."""

    @abstractmethod
    def write_result(self, entry: LineEntry, request_id: str, outcome: Outcome) -> bytes:
        """Writes one line of a file of results, without its line end."""

    def count_tokens(self, result: bytes) -> Mapping[str, int]:
        """Reads the usage in a result, for a protocol whose batches report its sum."""
        return {}
