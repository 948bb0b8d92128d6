"""What the API needs from the other deployments. `deployments/remote.py` does it over Serve."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Literal, Protocol

from beamsplit.generation import Delta, Generation, Media, MediaPart

State = Literal["ready", "starting", "asleep", "failed"]


@dataclass(frozen=True)
class ModelState:
    state: State
    replicas: int = 0
    detail: str = ""


class Backend(Protocol):
    """Both calls raise `ReplicaLost` when another replica is worth a try."""

    async def prepare(self, model: str, part: MediaPart, room: int, siblings: int) -> Media: ...

    def generate(
        self, model: str, generation: Generation, *, stream: bool, affinity: str
    ) -> AsyncGenerator[Delta]: ...

    async def states(self) -> dict[str, ModelState]: ...
