"""Puts a page's markup, styles and scripts into one document, so that the page is one request."""

import base64
import hashlib
import re
from collections.abc import Sequence
from functools import cached_property
from importlib.resources import files

from fastapi.responses import HTMLResponse

STATIC = files("beamsplit.api.web") / "static"


class Bundle:
    """The scripts are joined in order into one module, so each sees the names of the others."""

    def __init__(self, markup: str, styles: Sequence[str], scripts: Sequence[str]) -> None:
        self._markup = markup
        self._styles = ["common/base.css", *styles]
        self._scripts = ["vendor/preact.mjs", "common/dom.js", "common/server.js", *scripts]

    @cached_property
    def script(self) -> str:
        # Inside a script element, HTML's parser acts on these even in a string or a pattern.
        return re.sub(r"<(?=!--|/?script)", r"\\x3C", "\n".join(map(_read_script, self._scripts)))

    @cached_property
    def _page(self) -> tuple[str, str]:
        """The document, and its content policy."""
        style = re.sub(r"url\('(\w+\.woff2)'\)", _embed_font, "\n".join(map(_read, self._styles)))
        parts = {"style": style, "script": self.script, "logo": _read("common/logo.svg")}
        # A page runs only its own script, talks only to this server, and cannot turn text into
        # markup. The only pictures and clips that it can show are files that its user chose.
        return _read(self._markup).format(**parts), (
            f"default-src 'none'; script-src {_hash_source(self.script)}; "
            f"style-src {_hash_source(style)}; img-src data: blob:; media-src blob:; "
            "font-src data:; connect-src 'self'; base-uri 'none'; form-action 'none'; "
            "frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'"
        )

    def response(self) -> HTMLResponse:
        page, policy = self._page
        return HTMLResponse(page, headers={"Content-Security-Policy": policy})


def _read(name: str) -> str:
    return (STATIC / name).read_text("utf-8")


def _read_script(name: str) -> str:
    """Reads a script. A library that is a module becomes an object, named after its file."""
    text = re.sub(r"(?m)^//# sourceMappingURL=.*", "", _read(name))
    if not name.endswith(".mjs"):
        return text
    body, _, exports = text.rpartition("export")
    exports = re.sub(r"([\w$]+) as (\w+)", r"\2: \1", exports)
    return (
        f"const {name.split('/')[-1].removesuffix('.mjs')} = (() => {{{body}return {exports}}})();"
    )


def _embed_font(url: re.Match[str]) -> str:
    font = base64.b64encode((STATIC / "vendor" / url[1]).read_bytes()).decode()
    return f"url(data:font/woff2;base64,{font})"


def _hash_source(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
