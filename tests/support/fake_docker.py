"""As much of Docker's daemon as the Docker SDK needs to run one container, on loopback."""

import json
import re
import struct
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.support.fake_tgi import listening

ID = "c0ffee" * 10


@dataclass
class FakeDocker:
    on_start: object = lambda: None
    """What starting the container does."""
    has_image: bool = True
    start_error: str | None = None
    exit_code: int | None = None
    log: bytes = b""
    created: list = field(default_factory=list)
    calls: list = field(default_factory=list)
    host: str = ""

    @property
    def removed(self):
        return [path.split("/")[-1] for method, path in self.calls if method == "DELETE"]

    def environment(self, folder):
        """Points the SDK here, and away from this machine's daemon and credentials."""
        plain = {"DOCKER_TLS_VERIFY": "", "DOCKER_CERT_PATH": "", "NO_PROXY": "127.0.0.1"}
        (folder / "config.json").write_text("{}")
        return {"DOCKER_HOST": self.host, "DOCKER_CONFIG": str(folder), **plain}

    def answer(self, method, path, body):
        self.calls.append((method, path))
        match method, *path.split("/")[1:]:
            case "GET", "version":
                return 200, {"ApiVersion": "1.44"}
            case "POST", "images", "create":
                self.has_image = True
                return 200, {"status": "Downloaded"}
            case "GET", "images", *_:
                return (200, {"Id": "i"}) if self.has_image else (404, {"message": "No such image"})
            case "POST", "containers", "create":
                self.created.append(json.loads(body))
                return 201, {"Id": ID}
            case "POST", "containers", _, "start":
                if self.start_error:
                    return 500, {"message": self.start_error}
                self.on_start()
                return 204, b""
            case "GET", "containers", _, "json":
                status = "running" if self.exit_code is None else "exited"
                state = {"Status": status, "ExitCode": self.exit_code or 0}
                return 200, {"Id": ID, "State": state, "Config": {"Tty": False}}
            case "GET", "containers", _, "logs":
                return 200, struct.pack(">BxxxL", 2, len(self.log)) + self.log
            case "DELETE", "containers", _:
                return 204, b""
        return 404, {"message": "page not found"}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def _serve(self):
        path = re.sub(r"^/v[\d.]+/", "/", self.path).partition("?")[0]
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        status, reply = self.server.docker.answer(self.command, path, body)
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", len(content))
        self.end_headers()
        self.wfile.write(content)

    do_GET = do_POST = do_DELETE = _serve


@contextmanager
def fake_docker():
    server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
    server.docker = FakeDocker()
    with listening(server) as address:
        server.docker.host = f"tcp://{address}"
        yield server.docker
