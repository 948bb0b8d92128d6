"""Finds the path that a client meant, when its base URL has one `/v1` too few or too many."""

from fastapi import Request
from starlette.routing import Match

# No path has more steps than this after its version.
MAX_STEPS = 3


def guess_path(request: Request) -> str | None:
    root = request.get("root_path", "")
    steps = request["path"].removeprefix(root).strip("/").split("/")[-MAX_STEPS:]
    endings = ["/".join(steps[start:]) for start in range(len(steps))]
    for path in (f"{root}{version}/{ending}" for ending in endings for version in ("/v1", "")):
        scope = {**request.scope, "path": path}
        matches = (route.matches(scope)[0] for route in request.app.routes)
        if path != request["path"] and Match.FULL in matches:
            return path
    return None
