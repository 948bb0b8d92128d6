"""What an ingress knows of a model's replicas and of its queue."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Annotated, Literal, NamedTuple

from pydantic import Field

from beamsplit.errors import Unavailable
from beamsplit.generation import Generation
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
    next_try_s: int | None = None
    """How long until a start that failed is tried again."""
    last_loss: str | None = None
    """When and why a replica last exited because its engine had hung or died."""
    is_on_its_way: Annotated[bool, Field(exclude=True)] = False
    """Whether it has no replica only because one is being replaced, or waits for a shared GPU."""
    is_unservable: Annotated[bool, Field(exclude=True)] = False
    """Whether it has been changed or removed, and has left this ingress no replica to call."""

    def explain_wait(self, model: str, wait_s: float) -> Unavailable:
        """Gives the error for a request whose wait for this model has ended with no replica."""
        if self.is_unservable:
            problem = "was changed or removed as this request came; send it again."
            return Unavailable(problem, code="model_changed").about(model)
        if self.state == "failed":
            return Unavailable("failed to start:", code="model_failed").about(model, self.detail)
        why = self.detail or f"It is {'busy' if self.replicas else self.phase or 'starting'}."
        if self.last_failure:
            why += f" Its last start failed: {self.last_failure}"
        return Unavailable(f"had no free replica for {wait_s:g} s.").about(model, why)

    def of_adapter(self, name: str) -> "ModelState":
        """Derives an adapter's state from its base's, whose replicas serve it."""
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
    has_vacancy: Callable[[Generation], bool] = lambda generation: False
    """Whether a reply that one replica holds could start on another."""
