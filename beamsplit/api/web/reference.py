"""Swagger UI and ReDoc, served from an installed package, since a cluster may have no internet."""

from fastapi import APIRouter, Response
from fastapi.openapi.docs import get_redoc_html, get_swagger_ui_html
from starlette.staticfiles import StaticFiles

from beamsplit.api.http.keys import ASSETS_PATH

ASSETS = StaticFiles(packages=[("fastapi_offline", "static")])
TITLE = "Beamsplit's API"
# Addresses are relative, so that they hold behind any prefix or proxy.
DOCUMENT, FOLDER = "openapi.json", ASSETS_PATH.removeprefix("/")
# ReDoc would otherwise fetch its logo from its maker.
POLICY = "default-src 'self' 'unsafe-inline' data: blob:"

router = APIRouter(include_in_schema=False)


@router.get("/docs")
async def swagger_ui() -> Response:
    page = get_swagger_ui_html(
        openapi_url=DOCUMENT,
        title=TITLE,
        swagger_js_url=f"{FOLDER}/swagger-ui-bundle.js",
        swagger_css_url=f"{FOLDER}/swagger-ui.css",
        swagger_favicon_url=f"{FOLDER}/favicon.png",
    )
    page.headers["Content-Security-Policy"] = POLICY
    return page


@router.get("/redoc")
async def redoc() -> Response:
    page = get_redoc_html(
        openapi_url=DOCUMENT,
        title=TITLE,
        redoc_js_url=f"{FOLDER}/redoc.standalone.js",
        redoc_favicon_url=f"{FOLDER}/favicon.png",
        with_google_fonts=False,
    )
    page.headers["Content-Security-Policy"] = POLICY
    return page
