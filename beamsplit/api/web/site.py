"""Adds the pages for browsers to the application."""

from fastapi import FastAPI

from beamsplit.api.http.exchange import Observer
from beamsplit.api.http.keys import ASSETS_PATH
from beamsplit.api.web import console, pages, reference
from beamsplit.api.web.recorder import Recorder


def install(app: FastAPI) -> list[Observer]:
    """Returns what the pages need to watch requests with."""
    app.include_router(pages.router)
    app.include_router(console.router)
    app.include_router(reference.router)
    app.mount(ASSETS_PATH, reference.ASSETS)
    return [Recorder(app.state.gateway).observe]
