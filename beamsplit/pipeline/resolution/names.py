"""What one caller may call the models. To a team, the others do not exist."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from beamsplit.admission.states import ModelState
from beamsplit.capabilities import Task
from beamsplit.errors import ApiError, InvalidRequest, NotFound, RateLimited, quote
from beamsplit.settings import AdapterSettings, ModelSettings, RouteSettings, Settings

# What a model of each task does, and the path to ask it on.
PURPOSES: dict[Task, tuple[str, str]] = {
    "generate": ("generates text", "/v1/chat/completions"),
    "embed": ("makes embeddings", "/v1/embeddings"),
    "rerank": ("reranks documents", "/v1/rerank"),
}
WITHHELD = "An operator can see the cause."


class Names:
    def __init__(self, settings: Settings, listed: Sequence[str] | None = None) -> None:
        """`listed` holds a team's models, by any of their names. None means every model."""
        self._settings = settings
        self._bases = {a.name: model.name for model in settings.models for a in model.adapters}
        every = {model.name for model in settings.models} | self._bases.keys()
        every |= {route.name for route in settings.routes}
        seen = (
            every if listed is None else set(self._list_granted(listed, self._build_table(every)))
        )
        self._hidden = every - seen
        self._names = self._build_table(seen)
        entries: list[ModelSettings | AdapterSettings] = [*settings.models]
        entries += [entry for model in settings.models for entry in model.adapters]
        shown = {entry.source for entry in entries if entry.name in seen}
        self._secrets = {*map(repr, self._hidden), *({each.source for each in entries} - shown)}
        self.models = [model.name for model in settings.models if model.name in seen]
        self.adapters = [name for name in self._bases if name in seen]
        self.routes = {route.name: route for route in settings.routes if route.name in seen}
        # Beside adapters or routes, an unknown name is probably one of theirs misspelt.
        fallback = settings.fallback_model or (next(iter(every)) if len(every) == 1 else None)
        self._fallback = fallback if fallback in seen else None

    def __contains__(self, requested: str) -> bool:
        return requested in self._names

    @property
    def automatic(self) -> list[str]:
        """What `auto` chooses from. An adapter stands in for a base that is hidden."""
        return self.models + [name for name in self.adapters if self._bases[name] in self._hidden]

    def name_of(self, requested: str) -> str:
        if name := self._names.get(requested, self._fallback):
            return name
        raise self.not_found(requested)

    def route_of(self, requested: str) -> RouteSettings | None:
        if not self.routes or requested == "auto":
            return None
        return self.routes.get(self.name_of(requested))

    def not_found(self, requested: str) -> NotFound:
        usable = ", ".join([*self.models, *self.adapters, *self.routes])
        advice = f"Use one of: {usable}, or auto." if usable else "This key may use no model."
        message = f"The model {quote(requested)} does not exist. {advice}"
        return NotFound(message, "model", "model_not_found")

    def explain_wrong_task(self, requested: str, task: Task, tasks: Mapping[str, Task]) -> ApiError:
        """Makes the error for a model that was asked to do another task than its own.

        `tasks` has the task of the requested model, and of any others that have loaded."""
        if requested == "auto":
            is_unknown = not self.automatic
        else:
            # The fallback model stands in only for models of its own task.
            is_unknown = requested not in self and len(self._settings.models) > 1
        if is_unknown:
            return self.not_found(requested)
        name = self.automatic[0] if requested == "auto" else self.name_of(requested)
        does, path = PURPOSES[tasks[name]]
        others = f"No model here {PURPOSES[task][0]}."
        if able := ", ".join(other for other in self.automatic if tasks.get(other) == task):
            others = f"For this route, use one of: {able}."
        problem = f"{does}; ask it at {path}. {others}"
        return InvalidRequest(problem, "model", "wrong_task").about(name)

    def screen_states(self, states: Mapping[str, ModelState]) -> dict[str, ModelState]:
        """Leaves out the hidden models, and any cause that mentions one."""
        screened = {}
        for name in (*self.models, *self.adapters):
            state, faults = states[name], states[name].failed_adapters
            screened[name] = replace(
                state,
                detail=self._screen(state.detail),
                last_failure=state.last_failure and self._screen(state.last_failure),
                last_loss=state.last_loss and self._screen(state.last_loss),
                failed_adapters={a: self._screen(faults[a]) for a in faults if a in self.adapters},
            )
        return screened

    def screen_error(self, error: ApiError, asked: str) -> ApiError:
        """Gives the error as this caller may read it. `asked` stands in for a hidden base."""
        if not self._hidden:
            return error
        # Requests may share an error, as when they wait for one image.
        error = copy.copy(error)
        if error.model:
            model = asked if error.model in self._hidden else error.model
            return error.about(model, self._screen(error.cause))
        # Leave refusals alone: one may quote the client, and edits would reveal model names.
        if not isinstance(error, InvalidRequest | RateLimited):
            error.message = self._screen(error.message)
        return error

    def _screen(self, text: str) -> str:
        return WITHHELD if any(secret in text for secret in self._secrets) else text

    def _build_table(self, seen: set[str]) -> dict[str, str]:
        models = [model for model in self._settings.models if model.name in seen]
        # A later entry wins, so a name beats another model's source.
        names = {model.source: model.name for model in reversed(models)}
        names |= {alias: model.name for model in models for alias in model.aliases}
        return names | {name: name for name in seen}

    def _list_granted(self, listed: Sequence[str], names: dict[str, str]) -> Iterator[str]:
        """Lists the names that a grant covers. A route includes its models, since replies name
        them."""
        routes = {route.name: route.models for route in self._settings.routes}
        for name in filter(None, map(names.get, listed)):
            yield name
            yield from (names[model] for model in routes.get(name, ()))
