"""What replicas tell each other that Serve cannot, through the cluster's key-value store.

Every method is a short blocking call to the head node.
"""

from collections.abc import Iterable
from typing import Generic, TypeVar

from pydantic import BaseModel

from beamsplit.pipeline.backend import Phase
from beamsplit.settings import ModelSettings
from deployments.ray_internals import store_delete, store_get, store_put
from deployments.updates.versions import digest, for_replica

Record = TypeVar("Record", bound=BaseModel)


class Report(BaseModel):
    """What a model's replica says of itself."""

    phase: Phase | None = None
    max_model_len: int | None = None
    failed_adapters: dict[str, str] = {}
    interface: str | None = None
    gpus: dict[str, float] = {}
    """Its share of each GPU that it holds, by the GPU's id on its node."""
    ready_at: float | None = None
    is_dismissed: bool = False
    """An ingress sets this, to have the replica make way for its replacement."""


class Records(Generic[Record]):
    """One record for each replica."""

    def __init__(self, application: str, kind: type[Record]) -> None:
        self._prefix, self._kind = f"{application}/{kind.__name__}", kind
        self._seen: set[str] = set()

    def write(self, replica: str, record: Record) -> None:
        store_put(f"{self._prefix}/{replica}", record.model_dump_json().encode())

    def get(self, replica: str) -> Record | None:
        stored = store_get(f"{self._prefix}/{replica}")
        return self._kind.model_validate_json(stored) if stored else None

    def read(self, replicas: Iterable[str]) -> dict[str, Record]:
        """`replicas` are the live ones. The records of those that have gone are deleted."""
        live = set(replicas)
        for replica in self._seen - live:
            store_delete(f"{self._prefix}/{replica}")
        self._seen = live
        return {replica: record for replica in live if (record := self.get(replica))}


class LastFailure:
    """Serve's own message is replaced half a minute into the next try, so it is kept here."""

    def __init__(self, application: str, model: ModelSettings) -> None:
        # An edited model starts with a clean record.
        version = digest(for_replica(model).model_dump(mode="json"))
        self._key = f"{application}/failure/{model.name}/{version}"

    def write(self, cause: str) -> None:
        store_put(self._key, cause.encode(errors="replace"))

    def read(self) -> str:
        return (store_get(self._key) or b"").decode()
