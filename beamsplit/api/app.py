"""Assembles the HTTP application."""

from importlib.metadata import version

from fastapi import FastAPI
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from beamsplit.api import chat, completions, faults, models, pages, responses
from beamsplit.api.auth import KeyMiddleware, read_keys
from beamsplit.api.exchange import ExchangeMiddleware
from beamsplit.api.gateway import Gateway
from beamsplit.api.openapi import DescribedApp
from beamsplit.api.turnstile import TurnstileMiddleware


def create_app(gateway: Gateway) -> FastAPI:
    app = DescribedApp(
        title="Beamsplit",
        summary="Text and vision models behind one OpenAI-compatible endpoint.",
        version=version("beamsplit"),
        responses={"4XX": {"model": faults.ErrorEnvelope}, 503: {"model": faults.ErrorEnvelope}},
        exception_handlers={
            HTTPException: faults.on_http_error,
            RequestValidationError: faults.on_invalid_body,
        },
    )
    app.state.gateway = gateway
    for routes in (chat, responses, completions, models, pages):
        app.include_router(routes.router)

    # The last one added is the outermost.
    ingress = gateway.settings.ingress
    app.add_middleware(TurnstileMiddleware)
    app.add_middleware(faults.FaultMiddleware)
    if keys := read_keys(ingress):
        app.add_middleware(KeyMiddleware, keys=keys, settings=ingress)
    if ingress.cors_origins:
        app.add_middleware(
            CORSMiddleware,
            allow_origins=ingress.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["x-request-id", "retry-after"],
        )
    app.add_middleware(ExchangeMiddleware, metrics=gateway.metrics)
    return app
