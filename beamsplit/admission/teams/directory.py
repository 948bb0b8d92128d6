"""Says whose a key is, and follows the teams file and the key file as they change."""

import asyncio
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from beamsplit.admission.teams.file import (
    TEAMS_FILE,
    Roster,
    Team,
    digest_of,
    parse_teams,
    read_bytes,
)
from beamsplit.admission.teams.last_good import LastGood
from beamsplit.admission.teams.operators import KEY_FILE, parse_key_file, read_variable
from beamsplit.admission.teams.revocation import find_held_in_key_file, find_held_in_teams_file
from beamsplit.errors import ConfigError
from beamsplit.metrics import Metrics
from beamsplit.runtime.refresh import Refresher
from beamsplit.settings import IngressSettings
from beamsplit.store.backend import StoreDown
from beamsplit.store.shared import Shared, proxy

logger = logging.getLogger(__name__)

REREAD_AFTER_S = 1.0
# If a reread takes longer than this, requests go on with the keys that were last read.
REREAD_WAIT_S = 1.0
# A file that cannot be read keeps its keys for this long, since an editor may be replacing it.
UNREADABLE_S = 5.0
OPERATOR = ""
"""The team of an operator's key."""


@dataclass(frozen=True)
class FileFormat:
    setting: str
    parse: Callable[[bytes, Path], Roster]
    find_held: Callable[[bytes], set[bytes]]
    """Finds the digests of the keys in a file that `parse` refuses."""


def _parse_operators(data: bytes, path: Path) -> Roster:
    return Roster({}, {digest_of(key.encode()): OPERATOR for key in parse_key_file(data, path)})


TEAMS = FileFormat(TEAMS_FILE, parse_teams, find_held_in_teams_file)
OPERATORS = FileFormat(KEY_FILE, _parse_operators, find_held_in_key_file)


class RosterFile:
    """A file of keys. While it is refused, the last good one applies, less the removed keys."""

    def __init__(
        self, path: Path | None, format: FileFormat, shared: Shared, metrics: Metrics
    ) -> None:
        self.path = path
        self.roster = Roster({}, {})
        self.problem = ""
        """Why the file as it stands is not the one in use."""
        self._format, self._metrics = format, metrics
        self._saved = proxy(shared, LastGood)
        self._last_good: Roster | None = None
        self._data: bytes | None = None
        self._read_at = time.monotonic()
        self._refresher = Refresher(self._reread)
        self._saving: asyncio.Task[None] | None = None

    async def load(self) -> None:
        """Raises if the file cannot be read, or is refused and no replica has read a good one."""
        await self._reread()
        if self.problem and (self._data is None or not self._last_good):
            raise ConfigError(self.problem)

    async def refresh(self) -> None:
        if self.path:
            await self._refresher.refresh(REREAD_AFTER_S, REREAD_WAIT_S)

    async def _reread(self) -> None:
        if not self.path:
            return
        try:
            data = await asyncio.to_thread(read_bytes, self.path, self._format.setting)
        except ConfigError as error:
            self._data, is_gone = None, time.monotonic() > self._read_at + UNREADABLE_S
            await self._refuse(error, set() if is_gone else set(self.roster.members))
        else:
            self._read_at = time.monotonic()
            if data != self._data:
                await self._parse(data, self.path)
        if self.problem:
            self._metrics.refused_files.inc(1, {"file": self._format.setting})

    async def _parse(self, data: bytes, path: Path) -> None:
        try:
            roster = await asyncio.to_thread(self._format.parse, data, path)
        except Exception as error:
            # Whatever stopped the parser, a key that was removed must stop working.
            if not isinstance(error, ConfigError):
                error = ConfigError(f"{self._format.setting}: {path}: {type(error).__name__}")
            await self._refuse(error, await asyncio.to_thread(self._format.find_held, data))
        else:
            self.roster, self._last_good, self.problem = roster, roster, ""
            self._saving = asyncio.create_task(self._save(roster))
            logger.info("Read %d keys from %s.", len(roster.members), path)
        self._data = data

    async def _refuse(self, error: ConfigError, held: set[bytes]) -> None:
        self._last_good = self._last_good or await self._fetch_last_good()
        if good := self._last_good:
            members = {key: team for key, team in good.members.items() if key in held}
            self.roster = replace(good, members=members)
        if good and str(error) != self.problem:
            logger.warning(
                "%s. Of the keys that were last read, only those that it still holds work.", error
            )
        self.problem = str(error)

    async def _save(self, roster: Roster) -> None:
        """Saves the teams as the last good ones, with keys only as digests.

        They go as plain values, so that the actor imports nothing for them."""
        teams = [team.model_dump() for team in roster.teams.values()]
        with suppress(StoreDown):
            await self._saved.put(str(self.path), (teams, roster.members))

    async def _fetch_last_good(self) -> Roster | None:
        with suppress(StoreDown):
            if saved := await self._saved.get(str(self.path)):
                teams, members = saved
                return Roster({team["name"]: Team(**team) for team in teams}, members)
        return None


class Directory:
    def __init__(self, settings: IngressSettings, shared: Shared, metrics: Metrics) -> None:
        self.teams_file = RosterFile(settings.teams_file, TEAMS, shared, metrics)
        self.key_file = RosterFile(settings.api_keys_file, OPERATORS, shared, metrics)
        self._fixed = {digest_of(key.encode()): OPERATOR for key in read_variable(settings)}

    def team_of(self, digest: bytes) -> str | None:
        """Returns a key's team, or None for an unknown key.

        A key that is both a team's and an operator's counts as the team's."""
        for members in (self.teams_file.roster.members, self.key_file.roster.members, self._fixed):
            if digest in members:
                return members[digest]
        return None

    def get(self, name: str) -> Team:
        """Returns a team by its name. A team that has just been removed may use no model."""
        return self.teams_file.roster.teams.get(name) or Team(name=name, models=())

    def problems_for(self, team: str) -> dict[str, str | None]:
        """Says why each file is refused. Only an operator is told."""
        files = {"teams_problem": self.teams_file, "keys_problem": self.key_file}
        return {name: None if team else file.problem or None for name, file in files.items()}

    async def load(self) -> None:
        await self.teams_file.load()
        await self.key_file.load()

    async def refresh(self) -> None:
        await self.teams_file.refresh()
        await self.key_file.refresh()

    async def follow(self) -> None:
        """Keeps rereading the files.

        An idle ingress must see each edit too, to report a bad one and to save the last good
        one."""
        while self.teams_file.path or self.key_file.path:
            await asyncio.sleep(REREAD_AFTER_S)
            await self.refresh()
