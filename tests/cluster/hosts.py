"""Loopback stand-ins for the hosts that a cluster fetches from."""

import hashlib
import json
import re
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
            commit = re.search(r"\b[0-9a-f]{40}\b", self.path)
            with suppress(ConnectionError):
                self.send_response(status)
                self.send_header("Content-Length", str(len(body)))
                self.send_header("ETag", hashlib.sha1(body).hexdigest())
                self.send_header("X-Repo-Commit", commit[0] if commit else COMMIT)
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
        self.up, self.commit = False, COMMIT
        self._commits = {COMMIT: self.files}

    def push(self, files):
        """Moves `main` to a new commit."""
        self.commit, self.files = str(len(self._commits) + 1) * 40, self.files | files
        self._commits[self.commit] = self.files

    def __call__(self, path):
        if not self.up:
            return 503, b""
        commit = next((commit for commit in self._commits if commit in path), self.commit)
        files = self._commits[commit]
        if "/resolve/" in path:
            return 200, files[path.rpartition("/")[2]]
        if "/tree/" in path:
            listing = [
                {"type": "file", "path": name, "size": len(body), "oid": _oid(body)}
                for name, body in files.items()
            ]
            return 200, json.dumps(listing).encode()
        siblings = [{"rfilename": name} for name in files]
        return 200, json.dumps({"id": "any/model", "sha": commit, "siblings": siblings}).encode()


def _oid(body):
    return hashlib.sha1(body).hexdigest()
