"""Keeps the last good key files in the shared actor, for an ingress that starts in a bad edit."""

from typing import Any


class LastGood:
    def __init__(self) -> None:
        self._rosters: dict[str, object] = {}

    async def put(self, path: str, roster: object) -> None:
        self._rosters[path] = roster

    async def get(self, path: str) -> Any:
        return self._rosters.get(path)
