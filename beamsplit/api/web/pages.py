"""What a browser finds: the root, and the playground that the root sends it to."""

from fastapi import APIRouter, Request, Response
from fastapi.responses import HTMLResponse, JSONResponse, RedirectResponse
from pydantic import BaseModel

from beamsplit.api.web.bundle import Bundle

MARKDOWN = [
    *("vendor/marked.umd.js", "vendor/temml.min.js"),
    *(f"markdown/{name}.js" for name in ("highlight", "syntax", "view")),
]
OWN_SCRIPTS = ("snippets", "saving", "attachments", "request", "reply", "chat")
PLAYGROUND = Bundle(
    "playground/index.html",
    ["vendor/Temml-Local.css", "markdown/style.css", "playground/style.css"],
    [*MARKDOWN, *(f"playground/{name}.js" for name in OWN_SCRIPTS)],
)

router = APIRouter()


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
    return PLAYGROUND.response()


def _greet(request: Request, playground: str, message: str) -> Response:
    """Greets a client, or sends a browser to the playground.

    `playground` is a relative address, so that it holds behind any prefix or proxy."""
    headers = {"Vary": "Accept"}
    if "text/html" in request.headers.get("accept", ""):
        return RedirectResponse(playground, headers=headers)
    return JSONResponse({"message": message}, headers=headers)
