"""Resolves the name in a request to its candidates, without waking any model."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, partial

from beamsplit.admission.queues import Admission
from beamsplit.admission.teams.directory import Directory
from beamsplit.admission.usage import Caller
from beamsplit.capabilities import Task
from beamsplit.conversation import Conversation
from beamsplit.errors import ApiError, Unavailable, Unsuitable
from beamsplit.generation import MediaPart
from beamsplit.metrics import Metrics
from beamsplit.pipeline.catalogue import Catalogue
from beamsplit.pipeline.lifetime import Lifetime
from beamsplit.pipeline.models import Model
from beamsplit.pipeline.preparation import documents
from beamsplit.pipeline.preparation.unseen import replace_unseen
from beamsplit.pipeline.request import Request
from beamsplit.pipeline.resolution.candidates import Candidates
from beamsplit.pipeline.resolution.embeddings import find_mixed_vectors
from beamsplit.pipeline.resolution.names import Names
from beamsplit.pipeline.resolution.routes import ReadStates, RouteWatch, order_models
from beamsplit.pipeline.resolution.token_ids import collect_token_ids, require_same_tokens
from beamsplit.pipeline.retrieval.request import EmbedRequest, RerankRequest
from beamsplit.settings import RouteSettings

AnyRequest = Request | EmbedRequest | RerankRequest


class Resolver:
    def __init__(
        self,
        catalogue: Catalogue,
        teams: Directory,
        admission: Admission,
        read_states: ReadStates,
        metrics: Metrics,
    ) -> None:
        self._catalogue, self._teams, self._admission = catalogue, teams, admission
        self._read_states, self._metrics = read_states, metrics
        self._names = cache(partial(Names, catalogue.config))

    def names_for(self, caller: Caller) -> Names:
        """Gives the names that the caller may use. To a team, the others do not exist."""
        return self._names(self._teams.get(caller.team).models if caller.team else None)

    def is_route(self, requested: str, caller: Caller) -> bool:
        return self.names_for(caller).route_of(requested) is not None

    async def resolve(
        self,
        request: AnyRequest,
        lifetime: Lifetime,
        needs_replica: bool = True,
        parts: Sequence[MediaPart] | None = None,
    ) -> Candidates:
        """Gives the models that may take the request, or `parts` in place of its own media.

        Without `needs_replica`, a route's models go by their order alone, not by which are up."""
        names, requested = self.names_for(lifetime.caller), request.model
        parts = request.media_parts if parts is None else parts
        make = partial(Candidates, self._catalogue, names, lifetime, request.task, parts)
        if requested == "auto":
            candidates = make(await self._order_automatic(names, request.task, parts))
            # Only reading a file shows which model can take it.
            candidates.falls_back = any(part.kind == "document" for part in parts)
            return candidates
        lifetime.usage.model = names.name_of(requested)
        if not (route := names.route_of(requested)):
            return make([requested])

        await self._require_alike(route, names, request)
        order = order_models(route, names, lifetime.caller, request)
        watch = None
        if needs_replica:
            watch = RouteWatch(route.name, order[0], self._read_states, self._metrics)
            # With no fallbacks, a conversation waits for its own target rather than change models.
            order = await watch.rank(order, await self._find_full(order) if route.fallbacks else ())
        candidates = make(order)
        candidates.route, candidates.falls_back = watch, True
        return candidates

    async def pick(
        self, request: Request, lifetime: Lifetime, parts: Sequence[MediaPart] = ()
    ) -> Model:
        """Gives the first candidate that takes these parts, whether or not it is up."""
        candidates = await self.resolve(request, lifetime, needs_replica=False, parts=parts)
        for name in candidates:
            async with candidates.attempt(name):
                return await candidates.load(name, Model)
        raise candidates.fault

    async def amend(self, request: Request, fault: ApiError, lifetime: Lifetime) -> Request:
        """Gives the request without the old media that no candidate takes, or raises the fault."""
        if isinstance(fault, Unsuitable) and isinstance(prompt := request.prompt, Conversation):
            # An agent cannot take back what its tool read, and its model is told what it missed.
            if fault.code == documents.UNREAD and documents.is_result(fault.param, prompt):
                return replace(request, allow_unread_pages=True)
            prompt, count = await replace_unseen(prompt, partial(self.pick, request, lifetime))
            if count:
                return replace(request, prompt=prompt, media_replaced=count)
        raise fault

    async def _order_automatic(
        self, names: Names, task: Task, parts: Sequence[MediaPart]
    ) -> list[str]:
        """Orders the models for `auto`: as in the config, but first those that suit the media."""
        tasks = self._catalogue.tasks
        if not (order := [name for name in names.automatic if tasks.get(name, task) == task]):
            raise names.explain_wrong_task("auto", task, tasks)
        if not parts:
            return order
        files = [part for part in parts if part.kind == "document"]
        if any(map(documents.may_have_pictures, files)):
            parts = [*parts, MediaPart("image", "")]
        ranks = {}
        for name in order:
            if isinstance(model := await self._catalogue.peek(name), Unavailable):
                ranks[name] = 2 if files else 0
            else:
                ranks[name] = model.refusal(parts) is not None
        return sorted(order, key=ranks.__getitem__)

    async def _require_alike(self, route: RouteSettings, names: Names, request: AnyRequest) -> None:
        """Refuses a request whose meaning would depend on which of the route's models answers."""
        if isinstance(request, Request):
            await require_same_tokens(
                self._catalogue, names, route.name, collect_token_ids(request)
            )
        elif isinstance(request, EmbedRequest):
            # Deploying such a route fails too, unless its models' files could not be read then.
            await self._catalogue.warm(
                set(map(names.name_of, route.models)) - self._catalogue.tasks.keys()
            )
            config, tasks = self._catalogue.config, self._catalogue.tasks
            if problem := find_mixed_vectors(route, config, tasks):
                raise Unavailable(f"The {problem}.", "model", "model_failed")

    async def _find_full(self, order: Sequence[str]) -> set[str]:
        deployments = {name: self._catalogue.bases.get(name, name) for name in order}
        full = await self._admission.find_full(deployments.values())
        return {name for name in order if deployments[name] in full}
