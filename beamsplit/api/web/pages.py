"""What a browser finds: the root, and the playground that the root sends it to."""

import base64
import hashlib
from importlib.resources import files

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from pydantic import BaseModel

router = APIRouter()


def _read(name: str) -> str:
    return (files("beamsplit.api.web") / "playground" / name).read_text("utf-8")


def _source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


STYLE, SCRIPT = _read("style.css"), _read("snippets.js") + _read("chat.js")
PAGE = _read("index.html").format(style=STYLE, script=SCRIPT)
# The page runs only its own script, talks only to this server, and cannot turn text into markup.
POLICY = (
    f"default-src 'none'; script-src {_source(SCRIPT)}; style-src {_source(STYLE)}; "
    "img-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
    "frame-ancestors 'none'; require-trusted-types-for 'script'"
)


class Greeting(BaseModel):
    message: str


@router.get("/", response_model=Greeting, responses={307: {"description": "To the playground."}})
async def root(request: Request) -> Response:
    """Greet a probe or a script, and send a browser to the playground."""
    message = "Hello from Beamsplit. Try /playground in a browser, or read /docs."
    return _greet(request, "playground", message)


@router.get("/v1/", include_in_schema=False)
@router.get("/v1", response_model=Greeting, responses={307: {"description": "To the playground."}})
async def base_url(request: Request) -> Response:
    """Say what this address is for, and send a browser to the playground."""
    return _greet(
        request,
        "../playground" if request.url.path.endswith("/") else "playground",
        "This is the base URL for an OpenAI client. GET /v1/models lists the models, and "
        "POST /v1/chat/completions asks one. Try /playground in a browser, or read /docs.",
    )


@router.get("/playground", response_class=HTMLResponse)
async def playground() -> Response:
    """Chat with any model in a browser."""
    return HTMLResponse(PAGE, headers={"Content-Security-Policy": POLICY})


def _greet(request: Request, playground: str, message: str) -> Response:
    """`playground` is a relative address, so that it holds behind any prefix or proxy."""
    headers = {"Vary": "Accept"}
    if "text/html" in request.headers.get("accept", ""):
        return RedirectResponse(playground, headers=headers)
    return JSONResponse({"message": message}, headers=headers)
