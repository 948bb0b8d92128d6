"""Answers a request that offers to change protocol, as Java's client does with `Upgrade: h2c`.

uvicorn declines the offer, but its httptools parser has by then skipped the request's body. Serve
has no setting for the parser, so this uses private names of uvicorn's.
"""

import sys

import httptools
from uvicorn.config import HTTP_PROTOCOLS
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol


def ignore_upgrade_offers() -> None:
    """It applies to the HTTP servers that this process starts afterwards."""
    HTTP_PROTOCOLS["auto"] = f"{__name__}:{UpgradeIgnoringProtocol.__name__}"


class UpgradeIgnoringProtocol(HttpToolsProtocol):
    """uvicorn sets a WebSocket request aside unanswered. This has it do so with every upgrade."""

    _received = b""

    def data_received(self, data: bytes) -> None:
        self._received = data
        super().data_received(data)
        self._received = b""

    def _should_upgrade(self) -> bool:
        return self._get_upgrade() is not None

    def handle_websocket_upgrade(self) -> None:
        if super()._should_upgrade():
            return super().handle_websocket_upgrade()
        # The parser's exception, which uvicorn is handling, says where the body starts.
        upgrade = sys.exception()
        assert isinstance(upgrade, httptools.HttpParserUpgrade)
        body = self._received[upgrade.args[0] :]
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        return self.data_received(b"\r\n".join([*lines, b"", body]))
