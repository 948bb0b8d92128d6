"""What a model replica tells the ingress that Serve cannot: how its start is going."""

import hashlib

from pydantic import BaseModel

from beamsplit.pipeline.backend import Phase
from beamsplit.settings import ModelSettings
from deployments.ray_internals import store_delete, store_get, store_put


class Report(BaseModel):
    phase: Phase | None = None
    max_model_len: int | None = None
    failed_adapters: dict[str, str] = {}


class Reports:
    """One model's reports. Every method is a short blocking call to the head node."""

    def __init__(self, application: str, model: ModelSettings) -> None:
        # An edited model starts with a clean record.
        version = hashlib.sha256(model.model_dump_json().encode()).hexdigest()[:16]
        self._prefix = f"{application}/{model.name}/{version}"
        self._seen: set[str] = set()

    def write(self, replica: str, report: Report) -> None:
        store_put(f"{self._prefix}/{replica}", report.model_dump_json().encode())

    def read(self, replicas: set[str]) -> dict[str, Report]:
        """`replicas` are the live ones. The reports of those that have gone are deleted."""
        for replica in self._seen - replicas:
            store_delete(f"{self._prefix}/{replica}")
        self._seen = replicas
        stored = {replica: store_get(f"{self._prefix}/{replica}") for replica in replicas}
        return {key: Report.model_validate_json(value) for key, value in stored.items() if value}

    def write_failure(self, cause: str) -> None:
        """Serve's own message is replaced half a minute into the next try, so it is kept here."""
        store_put(self._prefix, cause.encode(errors="replace"))

    def read_failure(self) -> str:
        return (store_get(self._prefix) or b"").decode()
