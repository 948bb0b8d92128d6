"""The `args` of a Serve config, typed. docs/configuration.md describes every key."""

from typing import Annotated, Self

from pydantic import Field, PositiveFloat, model_validator

from beamsplit.settings.models import (
    AdapterSettings,
    ImageHistory,
    MediaBudget,
    ModelSettings,
    ToolFormat,
)
from beamsplit.settings.routes import RouteSettings
from beamsplit.settings.sampling import SamplingDefaults
from beamsplit.settings.section import MIB, Resources, Section, suggest, validate
from beamsplit.settings.tiers import (
    DocumentSettings,
    FetchSettings,
    GrammarSettings,
    IngressSettings,
    MediaSettings,
    StoreSettings,
)

__all__ = [
    "MIB",
    "RESERVED_NAMES",
    "AdapterSettings",
    "DocumentSettings",
    "FetchSettings",
    "GrammarSettings",
    "ImageHistory",
    "IngressSettings",
    "MediaBudget",
    "MediaSettings",
    "ModelSettings",
    "Resources",
    "RouteSettings",
    "SamplingDefaults",
    "Section",
    "Settings",
    "StoreSettings",
    "ToolFormat",
    "parse_settings",
    "suggest",
    "validate",
]

RESERVED_NAMES = ("ingress", "media", "auto")


class Settings(Section):
    models: Annotated[tuple[ModelSettings, ...], Field(min_length=1)]
    routes: tuple[RouteSettings, ...] = ()
    fallback_model: str | None = None
    longest_stream_s: PositiveFloat = 600
    spare_gpu_wait_s: float = Field(default=20, ge=0)
    """How long a changed model's new replica waits for resources, before an old one makes way."""
    ingress: IngressSettings = IngressSettings()
    media: MediaSettings = MediaSettings()
    store: StoreSettings = StoreSettings()

    @model_validator(mode="after")
    def _distinct_names(self) -> Self:
        taken = set(RESERVED_NAMES)
        served = [name for model in self.models for name in model.names]
        routes = [route.name for route in self.routes]
        for name in (*served, *routes):
            if name in taken:
                why = "is reserved" if name in RESERVED_NAMES else "is used twice"
                kind = "route name" if name in routes else "model name or alias"
                raise ValueError(f"the {kind} {name!r} {why}; choose another")
            taken.add(name)
        for route in self.routes:
            route.check_among(served)
        names = [model.name for model in self.models] + routes
        if self.fallback_model is not None and self.fallback_model not in names:
            hint = suggest(self.fallback_model, names)
            raise ValueError(f"fallback_model {self.fallback_model!r} is not a model; {hint}")
        return self


def parse_settings(args: object) -> Settings:
    return validate(Settings, args, "args")
