"""Puts a page's markup, styles and scripts into one document, so that the page is one request."""

import base64
import hashlib
from collections.abc import Sequence
from importlib.resources import files

from fastapi.responses import HTMLResponse


class Bundle:
    """The scripts are joined in order into one module, so each sees the names of the others."""

    def __init__(self, markup: str, styles: Sequence[str], scripts: Sequence[str]) -> None:
        self.style = _read("common/base.css", *styles)
        self.script = _read("common/dom.js", "common/server.js", *scripts)
        logo = _read("common/logo.svg")
        self.page = _read(markup).format(style=self.style, script=self.script, logo=logo)
        # A page runs only its own script, talks only to this server, and cannot turn text into
        # markup. The only pictures and clips that it can show are files that its user chose.
        self.policy = (
            f"default-src 'none'; script-src {_hash_source(self.script)}; "
            f"style-src {_hash_source(self.style)}; img-src data: blob:; media-src blob:; "
            "connect-src 'self'; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
            "require-trusted-types-for 'script'; trusted-types 'none'"
        )

    def response(self) -> HTMLResponse:
        return HTMLResponse(self.page, headers={"Content-Security-Policy": self.policy})


def _read(*names: str) -> str:
    folder = files("beamsplit.api.web") / "static"
    return "\n".join((folder / name).read_text("utf-8") for name in names)


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
