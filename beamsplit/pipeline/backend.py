"""What the pipeline needs from the other deployments. `deployments.transport` supplies it."""

from collections.abc import AsyncGenerator, Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple, Protocol

from beamsplit.errors import Unavailable
from beamsplit.generation import (
    Delta,
    Document,
    Generation,
    Media,
    MediaPart,
    PoolingInput,
    Vectors,
)
from beamsplit.prompts.learning.summary import DialectSummary

State = Literal["ready", "starting", "asleep", "failed"]
Phase = Literal["downloading", "loading", "waiting_for_resources"]


@dataclass(frozen=True)
class ModelState:
    state: State
    replicas: int = 0
    detail: str = ""
    phase: Phase | None = None
    """What a replica that is starting is doing."""
    last_failure: str | None = None
    """Why the last start failed, until one succeeds."""
    max_model_len: int | None = None
    """The context that is served, which is less than the checkpoint's if memory is short."""
    dialect: DialectSummary | None = None
    """How the model writes tool calls and reasoning."""
    failed_adapters: dict[str, str] = field(default_factory=dict)
    """Why each of the adapters that a replica cannot use was left out."""

    def no_free_replica(self, who: str, wait_s: float) -> Unavailable:
        why = self.detail or f"It is {'busy' if self.replicas else self.phase or 'starting'}."
        if self.last_failure:
            why += f" Its last start failed: {self.last_failure}"
        return Unavailable(f"{who} had no free replica for {wait_s:g} s. {why}")

    def of_adapter(self, name: str) -> "ModelState":
        """An adapter is served by its base's replicas, and so has their state."""
        shared = replace(self, failed_adapters={})
        if fault := self.failed_adapters.get(name):
            return replace(shared, state="failed", replicas=0, detail=fault)
        return shared


class Queue(NamedTuple):
    """A model's queue at this ingress."""

    waiting: int
    limit: int
    slots: int
    """How many replies the model's replicas make at once."""
    count_held: Callable[[int], None] = lambda change: None
    """Tells the autoscaler of requests that start or stop waiting outside this queue."""
    routes_to_any: Callable[[Sequence[str]], bool] = lambda replicas: True
    """Whether any of these replicas still takes requests."""


QueueOf = Callable[[str], Queue | None]
"""None for a model whose queue is not known yet."""


class Backend(Protocol):
    """Its calls raise `ReplicaLost` when another replica is worth a try."""

    async def prepare(self, model: str, part: MediaPart, room: int, image_count: int) -> Media: ...

    async def read(self, part: MediaPart) -> Document: ...

    async def render(
        self, model: str, pages: Sequence[MediaPart], rooms: Sequence[int], image_count: int
    ) -> Sequence[Media]:
        """`prepare` for several pages of one PDF."""

    def generate(
        self, model: str, generation: Generation, *, stream: bool, affinity: str
    ) -> AsyncGenerator[Delta]: ...

    async def pool(
        self, model: str, inputs: Sequence[PoolingInput], request_id: str
    ) -> Vectors: ...

    async def states(self) -> dict[str, ModelState]: ...
