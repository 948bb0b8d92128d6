"""What one caller may call the models. To a team, the others do not exist."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace

from beamsplit.errors import ApiError, NotFound, Overloaded, Unavailable, quoted
from beamsplit.pipeline.backend import ModelState
from beamsplit.settings import RouteSettings, Settings


class Names:
    def __init__(self, settings: Settings, listed: Sequence[str] | None = None) -> None:
        """`listed` is a team's models, by any of their names. None is all."""
        self._settings = settings
        self._bases = {a.name: model.name for model in settings.models for a in model.adapters}
        every = {model.name for model in settings.models} | self._bases.keys()
        every |= {route.name for route in settings.routes}
        seen = every if listed is None else set(self._granted(listed, self._table(every)))
        self._hidden = every - seen
        self._names = self._table(seen)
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
        message = f"The model {quoted(requested)} does not exist. {advice}"
        return NotFound(message, "model", "model_not_found")

    def redacted(self, text: str, about: str) -> str:
        """The server's own words about a model, without the names and sources of hidden ones.

        It must not be given a client's words, or it would show which of them are names."""
        if not (self._hidden and text):
            return text
        sources = {model.name: model.source for model in self._settings.models}
        sources |= {a.name: a.source for model in self._settings.models for a in model.adapters}
        shown = {source for name, source in sources.items() if name not in self._hidden}
        words = {repr(name): "another model" for name in self._hidden}
        words |= {source: "…" for source in sources.values() if source not in shown}
        if (base := self._bases.get(about)) in self._hidden:
            words[repr(base)] = repr(about)
        longest_first = "|".join(map(re.escape, sorted(words, key=len, reverse=True)))
        return re.sub(rf"(?<![\w-])({longest_first})(?![\w-])", lambda m: words[m[0]], text)

    def state_as_seen(self, name: str, state: ModelState) -> ModelState:
        faults = state.failed_adapters
        return replace(
            state,
            detail=self.redacted(state.detail, name),
            last_failure=state.last_failure and self.redacted(state.last_failure, name),
            failed_adapters={a: self.redacted(faults[a], a) for a in self.adapters if a in faults},
        )

    def hide_in(self, error: ApiError, about: str) -> None:
        if isinstance(error, Unavailable | Overloaded):
            error.message = self.redacted(error.message, about)
        elif not isinstance(error, NotFound):
            # An adapter's refusals are its base's. A 404 quotes the client, and must stay as it is.
            for adapter in dict.fromkeys([about, *self.adapters]):
                if (base := self._bases.get(adapter)) in self._hidden:
                    error.message = error.message.replace(f"odel {base!r}", f"odel {adapter!r}")

    def _table(self, seen: set[str]) -> dict[str, str]:
        models = [model for model in self._settings.models if model.name in seen]
        # A later entry wins, so a name beats another model's source.
        names = {model.source: model.name for model in reversed(models)}
        names |= {alias: model.name for model in models for alias in model.aliases}
        return names | {name: name for name in seen}

    def _granted(self, listed: Sequence[str], names: dict[str, str]) -> Iterator[str]:
        """A route brings its models, since its replies name them."""
        routes = {route.name: route.models for route in self._settings.routes}
        for name in filter(None, map(names.get, listed)):
            yield name
            yield from (names[model] for model in routes.get(name, ()))
