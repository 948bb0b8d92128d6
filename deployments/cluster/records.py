"""What replicas tell each other that Serve cannot, through the cluster's key-value store.

Every method is a short blocking call to the head node. The old and the new code share these
records during an upgrade, so keep each `key`, and give a new field a default.
"""

from collections.abc import Iterable
from typing import ClassVar, Generic, TypeVar

from pydantic import BaseModel

from beamsplit.admission.states import Phase
from beamsplit.errors import ConfigError
from beamsplit.settings import ModelSettings
from deployments.cluster.versions import digest, strip_ingress_settings
from deployments.internals.kv import delete_key, read_key, write_key
from deployments.internals.messages import spell_exception

# The author of the one `WaitNotes` record.
POLICY = "policy"
# Serve's controller imports this module, and after an upgrade still has the last release's
# `beamsplit.hub`. So that module's newer class is named here, and not imported.
MISTAKES = (spell_exception(ConfigError), "beamsplit.hub.LikelyMistake: ")
# Until a model has failed this many starts in a row, its callers wait for the next try.
LASTING_FAILURES = 3


class ClusterRecord(BaseModel):
    key: ClassVar[str]


class ReplicaReport(ClusterRecord):
    """What a model's replica says of itself."""

    key = "Report"

    phase: Phase | None = None
    max_model_len: int | None = None
    failed_adapters: dict[str, str] = {}
    interface: str | None = None
    gpus: dict[str, float] = {}
    """Its share of each GPU that it holds, by the GPU's id on its node."""
    follower_gpus: dict[str, list[str]] = {}
    """The GPUs that it holds on its other nodes, by node."""
    ready_at: float | None = None
    is_dismissed: bool = False
    """An ingress sets this, to have the replica make way for its replacement."""


class FailedStart(ClusterRecord):
    """A model's last start, if that failed. Serve's controller writes it; see `keep_retrying`."""

    key = "FailedStart"

    deploy: tuple[str, float] = ("", 0)
    """Serve's version of the deployment, and when the application was deployed."""
    count: int = 1
    message: str = ""
    next_try_at: float = 0
    has_ever_started: bool = False

    @property
    def is_mistake(self) -> bool:
        """Whether it looks like a fault of the config or the checkpoint."""
        return not self.has_ever_started and any(words in self.message for words in MISTAKES)

    @property
    def is_lasting(self) -> bool:
        return self.is_mistake or self.count >= LASTING_FAILURES


class LastHandover(ClusterRecord):
    """A model's replica has handed its replies over. The next one to start deletes this."""

    key = "LastHandover"

    since: float = 0


class Use(BaseModel):
    is_awaited: bool = False
    is_busy: bool = False
    last_used: float = 0


class Demand(ClusterRecord):
    """What an ingress tells the sharing policy: which models are in use, and which are awaited.

    Serve's own figures are samples, averaged over half a minute. They miss short requests, and
    show a model as busy long after it has fallen idle."""

    key = "Demand"

    models: dict[str, Use] = {}


class WaitNotes(ClusterRecord):
    """The sharing policy's answer: why each model that waits for a GPU does so."""

    key = "Turns"

    notes: dict[str, str] = {}
    written_at: float = 0


class LastLoss(ClusterRecord):
    """Why one of a model's replicas last exited by itself. Its author is the model's name."""

    key = "Loss"

    story: str = ""


Kind = TypeVar("Kind", bound=ClusterRecord)


class Records(Generic[Kind]):
    """The records of one kind, by their author's id or their model's name."""

    def __init__(self, application: str, kind: type[Kind]) -> None:
        self._prefix, self._kind = f"{application}/{kind.key}", kind
        self._seen: set[str] = set()

    def make_key(self, author: str) -> str:
        return f"{self._prefix}/{author}"

    def delete(self, author: str) -> None:
        delete_key(self.make_key(author))

    def write(self, author: str, record: Kind) -> None:
        write_key(self.make_key(author), record.model_dump_json().encode())

    def get(self, author: str) -> Kind | None:
        stored = read_key(self.make_key(author))
        return self._kind.model_validate_json(stored) if stored else None

    def read(self, replicas: Iterable[str]) -> dict[str, Kind]:
        """Returns the records of these live replicas, and deletes those of replicas that left."""
        live = set(replicas)
        for replica in self._seen - live:
            self.delete(replica)
        self._seen = live
        return {replica: record for replica in live if (record := self.get(replica))}


class LastFailure:
    """What has gone wrong in a model's latest start, in its replica's own words."""

    def __init__(self, application: str, model: ModelSettings) -> None:
        # An edited model starts with a clean record.
        version = digest(strip_ingress_settings(model).model_dump(mode="json"))
        self._key = f"{application}/failure/{model.name}/{version}"

    def write(self, cause: str) -> None:
        write_key(self._key, cause.encode(errors="replace"))

    def read(self) -> str:
        return (read_key(self._key) or b"").decode()
