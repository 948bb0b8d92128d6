"""The console's page, and the data that it shows to each kind of key."""

import asyncio
from contextlib import suppress
from typing import Literal

from fastapi import APIRouter, Response
from fastapi.responses import HTMLResponse
from msgspec.structs import asdict
from pydantic import BaseModel, Field

from beamsplit.admission.states import ModelState, Phase, State
from beamsplit.admission.usage import ANYONE, Caller
from beamsplit.api.http.context import Context, RequestContext
from beamsplit.api.web.bundle import Bundle
from beamsplit.api.web.health import Concern, find_concerns
from beamsplit.errors import Overloaded, Unauthorized, Unavailable
from beamsplit.jobs.batch import Batch
from beamsplit.pipeline.gateway import Gateway
from beamsplit.store.activity import STEPS_S, AccountUsage, Activity, ActivityReport, Figures
from beamsplit.store.backend import StoreDown
from beamsplit.store.shared import proxy
from beamsplit.store.tallies import Failure

CONSOLE = Bundle(
    "console/index.html",
    ["console/style.css"],
    [f"console/{name}.js" for name in ("formats", "charts", "sections", "months", "console")],
)
# The models' states matter most when the cluster is in trouble, so they wait no longer than this.
REPORT_WAIT_S = 3
BATCHES_READ, BATCHES_SHOWN = 50, 10
SERVERS_REFUSALS = (Unauthorized.status, Overloaded.status)

router = APIRouter()


class ModelRow(BaseModel):
    name: str
    source: str
    aliases: list[str]
    state: State
    phase: Phase | None
    detail: str
    last_failure: str | None
    replicas: int
    figures: Figures | None = Field(description="For a team, those of its own requests.")


class ErrorRow(BaseModel):
    time: float
    request_id: str
    team: str
    model: str
    route: str
    status: int
    code: str
    message: str | None = Field(description="Null if it may quote someone else's request.")
    origin: str = Field(description="For an operator, where in the code a 500 arose.")


class BatchRow(BaseModel):
    id: str
    team: str
    model: str | None
    status: str
    created_at: float
    total: int
    succeeded: int
    failed: int


class Limits(BaseModel):
    max_concurrent: int | None
    tokens_per_minute: int | None
    priority: float


class Overview(BaseModel):
    team: str = Field(description="Empty for an operator, who sees every team.")
    time: float | None = Field(description="Null, as the figures are, while their store is down.")
    step_s: int = Field(description="The time between two values of a series.")
    concerns: list[Concern] = Field(description="What is wrong, and why.")
    models: list[ModelRow]
    usage: list[AccountUsage]
    limits: dict[str, Limits] = Field(description="Those of each team in `usage`.")
    batches: list[BatchRow]
    errors: list[ErrorRow]
    teams_problem: str | None = Field(description="Why the teams file's last edit was refused.")
    keys_problem: str | None = Field(description="Why the key file's last edit was refused.")


@router.get("/console", response_class=HTMLResponse)
async def console() -> Response:
    """Watch the models, the teams and recent errors in a browser."""
    return CONSOLE.response()


@router.get("/console/data")
async def console_data(
    context: Context,
    response: Response,
    span: Literal["5m", "1h", "24h"] = "5m",
) -> Overview:
    """Give what the console shows: the whole cluster to an operator, and to a team its own part."""
    gateway, caller = context.gateway, context.caller
    response.headers["Cache-Control"] = "no-store"
    states = await gateway.states_for(caller)
    report = await _report(gateway, caller, span, states)
    figures, usage = (report.figures, report.usage) if report else ({}, [])
    # Behind a gateway, every user of a keyless server has the same owner.
    is_shared = caller.owner == ANYONE and gateway.settings.ingress.allow_anonymous
    # Where in the code a request failed is for operators alone.
    failures = (
        [f._replace(origin="") if caller.team else f for f in report.failures] if report else []
    )
    return Overview(
        concerns=[
            concern
            for name, state in states.items()
            for concern in find_concerns(name, state, figures.get(name), failures)
        ],
        team=caller.team,
        time=report.time if report else None,
        step_s=STEPS_S[span],
        models=[
            _describe_model(gateway, name, state, figures.get(name))
            for name, state in states.items()
        ],
        usage=usage,
        limits={row.team: Limits(**dict(gateway.teams.get(row.team))) for row in usage if row.team},
        batches=await _list_batches(context),
        errors=[_describe_error(failure, caller, is_shared) for failure in failures],
        **gateway.teams.problems_for(caller.team),
    )


async def _report(
    gateway: Gateway, reader: Caller, span: str, states: dict[str, ModelState]
) -> ActivityReport | None:
    replicas = {name: state.replicas for name, state in states.items()}
    routes = list(gateway.resolver.names_for(reader).routes)
    activity = proxy(gateway.shared, Activity)
    with suppress(StoreDown, TimeoutError):
        async with asyncio.timeout(REPORT_WAIT_S):
            return await activity.report(span, reader.team or None, replicas, routes)
    return None


async def _list_batches(context: RequestContext) -> list[BatchRow]:
    """Lists the latest batches, those that have not ended first. An operator sees every team's."""
    caller, found = context.caller, []
    with suppress(Unavailable, TimeoutError):
        async with asyncio.timeout(REPORT_WAIT_S):
            for kind in (kind for kind in context.jobs.kinds if kind.data is Batch):
                owner = caller.owner if caller.team else None
                found += await kind.records(context.gateway).list(owner, BATCHES_READ)
    found.sort(key=lambda record: (record.data.has_ended, -record.data.created_at))
    return [
        BatchRow(id=row.id, failed=row.data.errored + row.data.unfinished, **asdict(row.data))
        for row in found[:BATCHES_SHOWN]
    ]


def _describe_model(
    gateway: Gateway, name: str, state: ModelState, figures: Figures | None
) -> ModelRow:
    model = gateway.catalogue.settings.get(name)
    return ModelRow(
        name=name,
        source=(model or gateway.catalogue.adapters[name]).source,
        aliases=list(model.aliases) if model else [],
        state=state.state,
        phase=state.phase,
        detail=state.detail,
        last_failure=state.last_failure,
        replicas=state.replicas,
        figures=figures,
    )


def _describe_error(failure: Failure, reader: Caller, is_shared: bool) -> ErrorRow:
    """Makes an error's row.

    A message about a bad request may quote it, so only its sender's team or key reads that."""
    is_own = failure.team == reader.team and (bool(reader.team) or failure.owner == reader.owner)
    is_about_server = failure.status >= 500 or failure.status in SERVERS_REFUSALS
    message = failure.message if (is_own and not is_shared) or is_about_server else None
    return ErrorRow(**failure._asdict() | {"message": message})
