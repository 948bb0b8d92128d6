"""The endpoints that describe the server. None of them wakes a model."""

import asyncio
from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from beamsplit.admission.states import ModelState
from beamsplit.api.http.context import Context
from beamsplit.capabilities import Task
from beamsplit.errors import Unavailable
from beamsplit.pipeline.catalogue import Catalogue
from beamsplit.pipeline.resolution.names import Names
from beamsplit.settings import RouteSettings

VERSION = version("beamsplit")

router = APIRouter()


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "beamsplit"
    root: str
    aliases: list[str]
    parent: str | None = Field(default=None, description="An adapter's base.")
    task: Task | None = None
    max_model_len: int | None = None
    input_modalities: list[Literal["text", "image", "video"]] | None = None
    targets: dict[str, float] | None = Field(default=None, description="A route's, with weights.")
    fallbacks: list[str] | None = Field(default=None, description="A route's.")


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class Status(BaseModel):
    models: dict[str, ModelState]
    serve_mode: str | None = Field(
        default=None, description="How much of Serve's fast path is on: fast, partial or default."
    )
    teams_problem: str | None = Field(
        default=None, description="For an operator: why the teams file's last edit was refused."
    )
    keys_problem: str | None = Field(
        default=None, description="For an operator: why the key file's last edit was refused."
    )


@router.get("/v1/models")
async def list_models(context: Context) -> ModelList:
    """List the models, adapters and routes that the key may use, asleep or not."""
    catalogue, names = context.gateway.catalogue, context.gateway.resolver.names_for(context.caller)
    listed = [*names.models, *names.adapters, *names.routes]
    return ModelList(
        data=await asyncio.gather(*(_make_card(catalogue, names, name) for name in listed))
    )


@router.get("/v1/models/{model:path}")
async def describe_model(model: str, context: Context) -> ModelCard:
    """Describe one model, by its name, an alias or its source."""
    catalogue, names = context.gateway.catalogue, context.gateway.resolver.names_for(context.caller)
    return await _make_card(catalogue, names, names.name_of(model))


@router.get("/health")
async def health() -> dict[str, str]:
    """Answer whenever this ingress is alive, whatever state the models are in."""
    return {"status": "ok"}


@router.get("/version")
async def server_version() -> dict[str, str]:
    """Give Beamsplit's version."""
    return {"version": VERSION}


@router.get("/status")
async def status(context: Context) -> Status:
    """Give each model's state and, when it is failed or stuck, the cause."""
    states = await context.gateway.states_for(context.caller)
    problems = context.gateway.teams.problems_for(context.caller.team)
    return Status(models=states, serve_mode=context.gateway.serve_mode, **problems)


async def _make_card(catalogue: Catalogue, names: Names, name: str) -> ModelCard:
    if route := names.routes.get(name):
        return await _make_route_card(catalogue, names, route)
    parent = catalogue.bases.get(name)
    source = (catalogue.adapters[name] if parent else catalogue.settings[name]).source
    aliases = [] if parent else list(catalogue.settings[name].aliases)
    card = ModelCard(id=name, created=catalogue.created, root=source, aliases=aliases)
    card.parent = parent if parent in names.models else None
    if not isinstance(model := await catalogue.peek(name), Unavailable):
        card.task = model.checkpoint.task
        card.max_model_len = catalogue.max_model_len(model)
        card.input_modalities = ["text", *(kind for kind, n in model.media_limits.items() if n)]
    return card


async def _make_route_card(catalogue: Catalogue, names: Names, route: RouteSettings) -> ModelCard:
    """Makes a route's card.

    A route takes what any of its models takes, and promises the context that all of them have."""
    targets = {names.name_of(target.model): target.weight for target in route.targets}
    fallbacks = list(map(names.name_of, route.fallbacks))
    used = [name for name, weight in targets.items() if weight] + fallbacks
    cards = [
        card
        for card in await asyncio.gather(*(_make_card(catalogue, names, n) for n in used))
        if card.task
    ]
    kinds = dict.fromkeys(kind for card in cards for kind in card.input_modalities or ())
    return ModelCard(
        id=route.name,
        created=catalogue.created,
        root=route.name,
        aliases=[],
        task=cards[0].task if cards else None,
        max_model_len=min(filter(None, (card.max_model_len for card in cards)), default=None),
        input_modalities=list(kinds) or None,
        targets=targets,
        fallbacks=fallbacks,
    )
