"""Loopback stand-ins for the hosts that a cluster fetches from."""

import hashlib
import json
import threading
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

COMMIT = "1" * 40


@contextmanager
def host(answer):
    """Yields a URL. `answer` turns a path into a status and a body."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, body = answer(self.path.partition("?")[0])
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.send_header("ETag", hashlib.sha1(body).hexdigest())
                self.send_header("X-Repo-Commit", COMMIT)
                self.end_headers()
                self.wfile.write(body if self.command == "GET" else b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


class Hub:
    """Answers as the model hub does for one folder's small files, once it is `up`."""

    def __init__(self, folder):
        self.files = {file.name: file.read_bytes() for file in folder.glob("*.json")}
        self.up = False

    def __call__(self, path):
        if not self.up:
            return 503, b""
        if "/resolve/" in path:
            return 200, self.files[path.rpartition("/")[2]]
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(body), "oid": _oid(body)}
                for name, body in self.files.items()
            ]
            return 200, json.dumps(listing).encode()
        siblings = [{"rfilename": name} for name in self.files]
        return 200, json.dumps({"id": "any/model", "sha": COMMIT, "siblings": siblings}).encode()


def _oid(body):
    return hashlib.sha1(body).hexdigest()
