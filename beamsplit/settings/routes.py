"""A route: one name that spreads over several models, and falls back to others."""

from typing import Annotated, Self

from pydantic import Field, model_validator

from beamsplit.settings.section import ModelName, Section, suggest


class RouteTarget(Section):
    model: str
    weight: float = Field(default=1, ge=0, allow_inf_nan=False)


class RouteSettings(Section):
    name: ModelName
    targets: Annotated[tuple[RouteTarget, ...], Field(min_length=1)]
    fallbacks: tuple[str, ...] = ()

    @model_validator(mode="after")
    def _has_traffic(self) -> Self:
        if not any(target.weight for target in self.targets):
            raise ValueError("every target's weight is 0; give one of them a weight above 0")
        return self

    @property
    def models(self) -> tuple[str, ...]:
        return (*(target.model for target in self.targets), *self.fallbacks)

    def check_among(self, names: list[str]) -> None:
        """Checks the route against the names of the models, their aliases and their adapters."""
        for position, name in enumerate(self.models):
            if name not in names:
                problem = f"is not a model, an alias or an adapter; {suggest(name, names)}"
                raise ValueError(f"route {self.name!r}: {name!r} {problem}")
            if name in self.models[:position]:
                raise ValueError(f"route {self.name!r} lists {name!r} twice; remove one")
