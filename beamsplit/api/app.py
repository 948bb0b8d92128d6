"""Assembles the HTTP application."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from beamsplit.api.anthropic.routes import ANTHROPIC
from beamsplit.api.http import errors
from beamsplit.api.http.admission import AdmissionMiddleware
from beamsplit.api.http.exchange import ApiProtocol, ExchangeMiddleware
from beamsplit.api.http.keys import ASSETS_PATH, KeyMiddleware, is_open, read_keys
from beamsplit.api.http.teams import RATE_HEADERS, TeamMiddleware
from beamsplit.api.http.uploads import UploadMiddleware
from beamsplit.api.openai.protocol import OPENAI
from beamsplit.api.openapi import DescribedApp
from beamsplit.api.web import console, pages, reference
from beamsplit.api.web.recorder import Recorder
from beamsplit.pipeline.gateway import Gateway


def create_app(gateway: Gateway, protocols: Sequence[ApiProtocol] = (OPENAI, ANTHROPIC)) -> FastAPI:
    app = DescribedApp(
        title="Beamsplit",
        summary="Text and vision models behind one OpenAI-compatible endpoint.",
        version=version("beamsplit"),
        docs_url=None,
        redoc_url=None,
        responses={"4XX": {"model": errors.ErrorEnvelope}, 503: {"model": errors.ErrorEnvelope}},
        exception_handlers={
            HTTPException: errors.on_http_error,
            RequestValidationError: errors.on_invalid_body,
        },
    )
    app.state.gateway = gateway
    routers = [router for protocol in protocols for router in protocol.routers]
    for router in (*routers, pages.router, console.router, reference.router):
        app.include_router(router)
    app.mount(ASSETS_PATH, reference.ASSETS)
    observers = [Recorder(gateway).observe]

    # The last one added is the outermost.
    ingress = gateway.settings.ingress
    app.add_middleware(AdmissionMiddleware, wait_s=ingress.admission_wait_s)
    app.add_middleware(UploadMiddleware, settings=ingress)
    app.add_middleware(errors.FaultMiddleware)
    if ingress.teams_file:
        app.add_middleware(TeamMiddleware, metrics=gateway.metrics)
    if not is_open(ingress):
        keys = read_keys(ingress)
        app.add_middleware(KeyMiddleware, keys=keys, settings=ingress, teams=gateway.teams)
    if ingress.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=ingress.cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after", *RATE_HEADERS],
        )
    app.add_middleware(
        ExchangeMiddleware, metrics=gateway.metrics, protocols=protocols, observers=observers
    )
    return app
