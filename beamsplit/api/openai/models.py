"""The routes that describe the server. None of them wakes a model."""

import asyncio
from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from beamsplit.api.http.exchange import CurrentExchange, CurrentGateway
from beamsplit.capabilities import Task
from beamsplit.errors import Unavailable
from beamsplit.pipeline.backend import ModelState
from beamsplit.pipeline.catalogue import Catalogue
from beamsplit.pipeline.request import Exchange
from beamsplit.settings import RouteSettings

VERSION = version("beamsplit")
# The caller, where a program calls one of these functions itself.
OPERATOR = Exchange("")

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


@router.get("/v1/models")
async def list_models(gateway: CurrentGateway, exchange: CurrentExchange = OPERATOR) -> ModelList:
    """List the models, adapters and routes that the key may use, asleep or not."""
    catalogue = gateway.catalogue_for(exchange)
    names = [*catalogue.names.models, *catalogue.names.adapters, *catalogue.names.routes]
    return ModelList(data=await asyncio.gather(*(_card(catalogue, name) for name in names)))


@router.get("/v1/models/{model:path}")
async def describe_model(
    model: str, gateway: CurrentGateway, exchange: CurrentExchange = OPERATOR
) -> ModelCard:
    """Describe one model, by its name, an alias or its source."""
    catalogue = gateway.catalogue_for(exchange)
    return await _card(catalogue, catalogue.name_of(model))


@router.get("/health")
async def health() -> dict[str, str]:
    """Answer whenever this ingress is alive, whatever state the models are in."""
    return {"status": "ok"}


@router.get("/version")
async def server_version() -> dict[str, str]:
    """Give Beamsplit's version."""
    return {"version": VERSION}


@router.get("/status")
async def status(gateway: CurrentGateway, exchange: CurrentExchange = OPERATOR) -> Status:
    """Give each model's state and, when it is failed or stuck, the cause."""
    problem = None if exchange.team else gateway.teams.problem or None
    states = await gateway.states_for(exchange)
    return Status(models=states, serve_mode=gateway.serve_mode, teams_problem=problem)


async def _card(catalogue: Catalogue, name: str) -> ModelCard:
    if route := catalogue.names.routes.get(name):
        return await _route_card(catalogue, route)
    parent = catalogue.bases.get(name)
    source = (catalogue.adapters[name] if parent else catalogue.settings[name]).source
    aliases = [] if parent else list(catalogue.settings[name].aliases)
    card = ModelCard(id=name, created=catalogue.created, root=source, aliases=aliases)
    card.parent = parent if parent in catalogue.names.models else None
    if not isinstance(model := await catalogue.peek(name), Unavailable):
        card.task = model.checkpoint.task
        card.max_model_len = catalogue.max_model_len(model)
        card.input_modalities = ["text", *(kind for kind, n in model.media_limits.items() if n)]
    return card


async def _route_card(catalogue: Catalogue, route: RouteSettings) -> ModelCard:
    """It takes what any of its models takes, and promises the context that all of them have."""
    targets = {catalogue.name_of(target.model): target.weight for target in route.targets}
    fallbacks = list(map(catalogue.name_of, route.fallbacks))
    used = [name for name, weight in targets.items() if weight] + fallbacks
    cards = [
        card for card in await asyncio.gather(*(_card(catalogue, n) for n in used)) if card.task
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
