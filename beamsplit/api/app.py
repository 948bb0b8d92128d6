"""Assembles the HTTP application."""

from collections.abc import Sequence
from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from beamsplit.admission.teams.access import NO_KEYS, decide_access
from beamsplit.api.anthropic.handlers import ANTHROPIC
from beamsplit.api.batches.protocol import FILES_AND_BATCHES
from beamsplit.api.http import errors
from beamsplit.api.http.body import ShortcutMiddleware
from beamsplit.api.http.context import RATE_HEADERS, ApiProtocol, ContextMiddleware
from beamsplit.api.http.keys import ASSETS_PATH, KeyMiddleware, LocalHostMiddleware
from beamsplit.api.http.overload import OverloadMiddleware
from beamsplit.api.http.uploads import UploadMiddleware
from beamsplit.api.openai.protocol import OPENAI
from beamsplit.api.openapi import DescribedApp
from beamsplit.api.web import console, pages, reference, usage
from beamsplit.jobs.worker import Jobs
from beamsplit.pipeline.gateway import Gateway
from beamsplit.runtime.cutoff import Cutoff


def create_app(
    gateway: Gateway,
    protocols: Sequence[ApiProtocol] = (OPENAI, ANTHROPIC, FILES_AND_BATCHES),
    host: str = "127.0.0.1",
) -> FastAPI:
    """Builds the HTTP application. `host` is the address that the server listens on."""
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
    routers = [router for protocol in protocols for router in protocol.routers]
    for router in (*routers, pages.router, console.router, usage.router, reference.router):
        app.include_router(router)
    app.mount(ASSETS_PATH, reference.ASSETS)

    # The last one added is the outermost.
    ingress = gateway.settings.ingress
    app.add_middleware(ShortcutMiddleware, routers=routers)
    app.add_middleware(OverloadMiddleware, wait_s=ingress.admission_wait_s)
    app.add_middleware(UploadMiddleware, settings=ingress)
    app.state.requests = Cutoff()
    app.add_middleware(errors.FaultMiddleware, requests=app.state.requests)
    match decide_access(ingress, host):
        case "keys":
            app.add_middleware(KeyMiddleware)
        case "nobody":
            app.add_middleware(KeyMiddleware, refusal=NO_KEYS)
        case "local":
            app.add_middleware(LocalHostMiddleware, host=host)
    if ingress.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=ingress.cors_origins,
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after", *RATE_HEADERS],
        )
    app.state.jobs = Jobs(gateway, [kind for protocol in protocols for kind in protocol.jobs])
    app.add_middleware(ContextMiddleware, jobs=app.state.jobs, protocols=protocols)
    return app
