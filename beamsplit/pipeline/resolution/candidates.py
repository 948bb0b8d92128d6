"""The models that may answer one request, and the one rule for going from one to the next."""

from collections.abc import AsyncIterator, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, nullcontext
from typing import TypeVar

from beamsplit.capabilities import Task
from beamsplit.errors import ApiError, InvalidRequest, RateLimited, Unsuitable
from beamsplit.generation import MediaPart
from beamsplit.pipeline.catalogue import Catalogue
from beamsplit.pipeline.lifetime import Lifetime
from beamsplit.pipeline.models import ServedModel
from beamsplit.pipeline.resolution.names import Names
from beamsplit.pipeline.resolution.routes import RouteWatch

OVERFLOW = "context_length_exceeded"
# These faults are the model's rather than the request's, so another model may take it.
UNSUITABLE = ("wrong_task", OVERFLOW, "model_not_found")

Kind = TypeVar("Kind", bound=ServedModel)


class Candidates:
    """The models that may answer a request.

    Iterating gives their names, best first, until one fails in a way that rules out the rest."""

    def __init__(
        self,
        catalogue: Catalogue,
        names: Names,
        lifetime: Lifetime,
        task: Task,
        parts: Sequence[MediaPart],
        order: Sequence[str],
    ) -> None:
        self.route: RouteWatch | None = None
        """Set for a route, if the request needs a replica."""
        self.falls_back = False
        """Whether to go on after a model has loaded. If not, the first that loads is the last."""
        self._left, self._task, self._parts = list(order), task, parts
        self._catalogue, self._names, self._lifetime = catalogue, names, lifetime
        self._faults: list[ApiError] = []

    def __iter__(self) -> Iterator[str]:
        while self._left:
            yield self._left.pop(0)

    async def load(self, name: str, kind: type[Kind]) -> Kind:
        """Gives the model, if its files load and it takes the request's task and media."""
        model = await self._catalogue.load(self._names.name_of(name))
        if model.checkpoint.task != self._task or not isinstance(model, kind):
            raise self._names.explain_wrong_task(name, self._task, self._catalogue.tasks)
        if refusal := model.find_early_refusal(self._parts):
            raise refusal
        if not self.falls_back:
            self._left.clear()
            self._faults.clear()
        self._lifetime.usage.model = model.name
        return model

    @asynccontextmanager
    async def attempt(self, name: str) -> AsyncIterator[ExitStack]:
        """Yields a stack for what the attempt holds. A success keeps that until the request ends.

        A failure gives it back at once, and is kept for `fault` instead of being raised."""
        with ExitStack() as held:
            try:
                async with self.route.watch(name, self._left) if self.route else nullcontext():
                    yield held
            except ApiError as fault:
                self._record(fault)
            except BaseException:
                # The lifetime releases the reservation, once it knows how the request ended.
                self._lifetime.held.push(held.pop_all())
                raise
            else:
                self._lifetime.held.push(held.pop_all())

    @property
    def fault(self) -> ApiError:
        """The error to report when no model answered.

        A fault worth retrying comes first, then one that tells an agent to compact, then the
        earliest."""
        return min(
            self._faults,
            key=lambda f: (
                isinstance(f, InvalidRequest),
                f.code != OVERFLOW,
                f.code == "wrong_task",
            ),
        )

    def _record(self, fault: ApiError) -> None:
        # The next embedding model's vectors could not be compared with this one's.
        changes_vectors = self._task == "embed" and not self.falls_back
        if _is_final(fault) or (changes_vectors and not isinstance(fault, InvalidRequest)):
            self._left, self._faults = [], [fault]
        elif self.falls_back:
            self._faults.append(fault)
            if self._left:
                self._lifetime.usage.forget_attempt()
            elif self.route:
                self._lifetime.usage.model = self.route.name
        else:
            # With `auto`, vision models tend to come last, and their refusals say the most.
            self._faults.insert(0, fault)


def _is_final(fault: ApiError) -> bool:
    if isinstance(fault, InvalidRequest):
        return not (fault.code in UNSUITABLE or isinstance(fault, Unsuitable))
    return isinstance(fault, RateLimited)
