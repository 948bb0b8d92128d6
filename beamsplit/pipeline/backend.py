"""What the pipeline needs from the other deployments. `deployments.transport` supplies it."""

from collections.abc import Callable, Sequence
from typing import Protocol

from beamsplit.admission.states import ModelState, Queue
from beamsplit.generation import (
    Document,
    Generation,
    Media,
    MediaPart,
    PoolingInput,
    Sink,
    Vectors,
)

QueueOf = Callable[[str], Queue | None]
"""None for a model whose queue is not known yet."""
OnTaken = Callable[[str, float | None], None]
"""Called with the id of the replica that has taken the work, and how long that took if known."""


class Backend(Protocol):
    """The replicas behind the ingress, as the pipeline calls them.

    A call raises `ReplicaLost` when another replica is worth a try."""

    async def prepare(self, model: str, part: MediaPart, room: int, image_count: int) -> Media: ...

    async def read(self, part: MediaPart) -> Document: ...

    async def render(
        self, model: str, pages: Sequence[MediaPart], rooms: Sequence[int], image_count: int
    ) -> Sequence[Media]:
        """Does what `prepare` does, for several pages of one PDF."""

    async def write_reply(
        self,
        model: str,
        generation: Generation,
        sink: Sink,
        *,
        stream: bool,
        affinity: str,
        on_taken: OnTaken,
    ) -> None:
        """Has one replica make the reply, and returns once the sink has had its last delta."""

    async def pool(
        self, model: str, inputs: Sequence[PoolingInput], request_id: str, on_taken: OnTaken
    ) -> Vectors: ...

    async def states(self) -> dict[str, ModelState]: ...
