"""Follows the teams file as it changes."""

import asyncio
import logging
from contextlib import suppress
from functools import partial
from pathlib import Path

from beamsplit.errors import ConfigError
from beamsplit.refresh import Refresher
from beamsplit.store.backend import StoreDown
from beamsplit.store.shared import Shared, proxy
from beamsplit.teams.file import Roster, Team, parse_teams, read_bytes
from beamsplit.teams.ledger import LastGood

logger = logging.getLogger(__name__)

REREAD_AFTER_S = 1.0


class Directory:
    def __init__(self, path: Path | None, shared: Shared) -> None:
        self.path = path
        self.problem = ""
        """Why the file as it stands is not the one in use."""
        self._saved = proxy(shared, LastGood)
        self._roster: Roster | None = None
        self._data: bytes | None = None
        self._file = Refresher(partial(self._reread, path)) if path else None
        self._saving: asyncio.Task[None] | None = None

    def team_of(self, digest: bytes) -> str | None:
        return self._roster.members.get(digest) if self._roster else None

    def get(self, name: str) -> Team:
        """A team that has just been removed may use no model."""
        team = self._roster.teams.get(name) if self._roster else None
        return team or Team(name=name, models=())

    async def load(self) -> None:
        """A replica that starts during a bad edit takes the last good file from the others."""
        if self.path:
            await self._reread(self.path)
            if self._roster is None:
                raise ConfigError(self.problem)

    async def refresh(self) -> None:
        if self._file:
            await self._file.refresh(REREAD_AFTER_S, wait_s=REREAD_AFTER_S)

    async def follow(self) -> None:
        """An idle ingress must see each edit too, or a later bad one would leave it older keys."""
        while self.path:
            await asyncio.sleep(REREAD_AFTER_S)
            await self.refresh()

    async def _reread(self, path: Path) -> None:
        try:
            if (data := await asyncio.to_thread(read_bytes, path)) != self._data:
                self._roster = await asyncio.to_thread(parse_teams, data, path)
                self._data = data
                self._saving = asyncio.create_task(self._save(self._roster))
                logger.info("Read %d teams from %s.", len(self._roster.teams), path)
            self.problem = ""
        except ConfigError as error:
            self._roster = self._roster or await self._last_good()
            if self._roster and str(error) != self.problem:
                logger.warning("%s. The teams that were last read still apply.", error)
            self.problem = str(error)

    async def _save(self, roster: Roster) -> None:
        """As plain values, so that the actor imports nothing for them. Keys are only digests."""
        teams = [team.model_dump() for team in roster.teams.values()]
        with suppress(StoreDown):
            await self._saved.put(str(self.path), (teams, roster.members))

    async def _last_good(self) -> Roster | None:
        with suppress(StoreDown):
            if saved := await self._saved.get(str(self.path)):
                teams, members = saved
                return Roster({team["name"]: Team(**team) for team in teams}, members)
        return None
