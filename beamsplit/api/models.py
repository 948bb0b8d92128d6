"""The routes that describe the server. None of them wakes a model."""

from typing import Literal

from fastapi import APIRouter
from pydantic import BaseModel

from beamsplit.api.backend import ModelState
from beamsplit.api.catalogue import Catalogue
from beamsplit.api.gateway import CurrentGateway

router = APIRouter()


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "beamsplit"
    root: str
    aliases: list[str]


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class Status(BaseModel):
    models: dict[str, ModelState]


@router.get("/v1/models")
async def list_models(gateway: CurrentGateway) -> ModelList:
    """List the configured models, asleep or not."""
    return ModelList(data=[_card(gateway.catalogue, name) for name in gateway.catalogue.settings])


@router.get("/v1/models/{model:path}")
async def describe_model(model: str, gateway: CurrentGateway) -> ModelCard:
    """Describe one model, by its name, an alias or its source."""
    return _card(gateway.catalogue, gateway.catalogue.name_of(model))


@router.get("/health")
async def health() -> dict[str, str]:
    """Answer whenever this ingress is alive, whatever state the models are in."""
    return {"status": "ok"}


@router.get("/status")
async def status(gateway: CurrentGateway) -> Status:
    """Give each model's state and, when it is failed or stuck, the cause."""
    states = dict(await gateway.backend.states())
    for name, state in states.items():
        if fault := await gateway.catalogue.fault(name):
            failed = fault.code == "model_failed"
            states[name] = ModelState(
                "failed" if failed else "starting", state.replicas, fault.message
            )
    return Status(models=states)


def _card(catalogue: Catalogue, name: str) -> ModelCard:
    model = catalogue.settings[name]
    return ModelCard(
        id=name, created=catalogue.created, root=model.source, aliases=list(model.aliases)
    )
