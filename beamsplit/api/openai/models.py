"""The routes that describe the server. None of them wakes a model."""

import asyncio
from importlib.metadata import version
from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel, Field

from beamsplit.api.http.exchange import CurrentGateway
from beamsplit.capabilities import Task
from beamsplit.errors import Unavailable
from beamsplit.pipeline.backend import ModelState
from beamsplit.pipeline.catalogue import Catalogue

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


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class Status(BaseModel):
    models: dict[str, ModelState]
    serve_mode: str | None = Field(
        default=None, description="How much of Serve's fast path is on: fast, partial or default."
    )


@router.get("/v1/models")
async def list_models(gateway: CurrentGateway) -> ModelList:
    """List the configured models and their adapters, asleep or not."""
    catalogue = gateway.catalogue
    names = [*catalogue.settings, *catalogue.adapters]
    return ModelList(data=await asyncio.gather(*(_card(catalogue, name) for name in names)))


@router.get("/v1/models/{model:path}")
async def describe_model(model: str, gateway: CurrentGateway) -> ModelCard:
    """Describe one model, by its name, an alias or its source."""
    return await _card(gateway.catalogue, gateway.catalogue.name_of(model))


@router.get("/health")
async def health() -> dict[str, str]:
    """Answer whenever this ingress is alive, whatever state the models are in."""
    return {"status": "ok"}


@router.get("/version")
async def server_version() -> dict[str, str]:
    """Give Beamsplit's version."""
    return {"version": VERSION}


@router.get("/status")
async def status(gateway: CurrentGateway) -> Status:
    """Give each model's state and, when it is failed or stuck, the cause."""
    return Status(models=await gateway.states(), serve_mode=gateway.serve_mode)


async def _card(catalogue: Catalogue, name: str) -> ModelCard:
    parent = catalogue.bases.get(name)
    source = (catalogue.adapters[name] if parent else catalogue.settings[name]).source
    aliases = [] if parent else list(catalogue.settings[name].aliases)
    card = ModelCard(
        id=name, created=catalogue.created, root=source, aliases=aliases, parent=parent
    )
    if not isinstance(model := await catalogue.peek(name), Unavailable):
        card.task = model.checkpoint.task
        card.max_model_len = catalogue.max_model_len(model)
        card.input_modalities = ["text", *(kind for kind, n in model.media_limits.items() if n)]
    return card
