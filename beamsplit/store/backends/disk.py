"""The head node's disk: an SQLite file for rows, and a folder for files."""

import asyncio
import fcntl
import math
import os
import shutil
import socket
import sqlite3
import tempfile
import threading
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

from filelock import FileLock, Timeout

from beamsplit.store.backend import Span, StoreDown
from beamsplit.store.backends.sqlite import SqliteTable
from beamsplit.store.shared import Shared

FOLDER_VARIABLE = "BEAMSPLIT_STORE_FOLDER"
DATABASE_NAME = "store.db"
FILES_NAME = "files"
# Containers on one machine have the same id, though their host names differ.
BOOT_ID = Path("/proc/sys/kernel/random/boot_id")

Location = tuple[str, str, int | None]
"""The path from the config, or an empty one; the application's name; and the server's port.

With no path and no port there is no server to find the data again, so the folder is temporary."""


class HeadDisk:
    """One of these serves all the ingress replicas of an application, and outlives an upgrade.

    So only plain values reach it, and its methods must not change. They are those of `Rows` and
    `Objects`, with a location first."""

    def __init__(self) -> None:
        self._tables: dict[Location, SqliteTable] = {}
        self._folders: dict[tuple[str, int | None], Path] = {}
        self._locks = ExitStack()
        weakref.finalize(self, self._locks.close)
        self._opening = threading.RLock()

    async def get(self, location: Location, keys: Sequence[str]) -> list[bytes | None]:
        with _report_faults(location):
            return await asyncio.wrap_future((await self._find_table(location)).get(keys))

    async def scan(self, location: Location, *arguments: Any) -> list[str]:
        with _report_faults(location):
            return await asyncio.wrap_future((await self._find_table(location)).scan(*arguments))

    async def commit(self, location: Location, *writes: Mapping[str, Any]) -> bool:
        expect, at_least, put, add = writes
        with _report_faults(location):
            table = await self._find_table(location)
            return await asyncio.wrap_future(table.commit((expect, at_least, put, add)))

    async def write(self, location: Location, name: str, data: bytes) -> None:
        with _report_faults(location):
            await asyncio.to_thread(lambda: _write_durably(self._find_files(location) / name, data))

    async def read(self, location: Location, spans: Sequence[Span]) -> list[bytes] | None:
        with _report_faults(location):
            return await asyncio.to_thread(lambda: _read_spans(self._find_files(location), spans))

    async def remove(self, location: Location, names: Sequence[str]) -> None:
        def unlink() -> None:
            for name in names:
                (self._find_files(location) / name).unlink(missing_ok=True)

        with _report_faults(location):
            await asyncio.to_thread(unlink)

    async def _find_table(self, location: Location) -> SqliteTable:
        return self._tables.get(location) or await asyncio.to_thread(self._open_table, location)

    def _open_table(self, location: Location) -> SqliteTable:
        with self._opening:
            if location not in self._tables:
                path = self._find_path(location, DATABASE_NAME)
                path.parent.mkdir(0o700, parents=True, exist_ok=True)
                if location[0]:
                    self._locks.enter_context(_bind_to_this_machine(path))
                self._tables[location] = SqliteTable(path, location[1])
            return self._tables[location]

    def _find_files(self, location: Location) -> Path:
        return self._find_path(location, FILES_NAME)

    def _find_path(self, location: Location, default_name: str) -> Path:
        path, application, port = location
        if path:
            return Path(path).expanduser()
        with self._opening:
            if (application, port) not in self._folders:
                self._folders[application, port] = self._take_folder(application, port)
            return self._folders[application, port] / default_name

    def _take_folder(self, application: str, port: int | None) -> Path:
        """Makes a server's default folder, and locks it against any other server."""
        if port is None:
            folder = Path(tempfile.mkdtemp(prefix="beamsplit-store-"))
            weakref.finalize(self, shutil.rmtree, folder, ignore_errors=True)
            return folder
        folder = name_default_folder(application, port)
        folder.mkdir(0o700, parents=True, exist_ok=True)
        lock = FileLock(folder / "lock", blocking=False, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise StoreDown(
                f"another server with the same application name and port is using {folder}. "
                f"Give one of them another name, store.url or {FOLDER_VARIABLE}"
            ) from None
        self._locks.callback(lock.release)
        return folder


class DiskClient:
    """Gives an ingress the `Rows` or the `Objects` at one location on the head node."""

    def __init__(self, shared: Shared, location: Location) -> None:
        self._shared, self._location = shared, location

    def __getattr__(self, method: str) -> Any:
        return partial(self._shared.call, HeadDisk, method, self._location)

    async def read_capacity(self) -> float:
        return math.inf


def name_default_folder(application: str, port: int) -> Path:
    """Clients know a server by its port, and the applications on one port have different names."""
    data = Path(os.environ.get("XDG_DATA_HOME") or "~/.local/share")
    root = Path(os.environ.get(FOLDER_VARIABLE) or data / "beamsplit").expanduser()
    return root / f"{quote(application, safe='')}-{port}"


def _bind_to_this_machine(database: Path) -> IO[str]:
    """Holds a lock that other machines can see, since they would corrupt a database in use.

    SQLite's processes agree through shared memory, which a network's file system does not share."""
    machine = BOOT_ID.read_text().strip() if BOOT_ID.exists() else socket.gethostname()
    prefix = f"{database.name}.machine-"
    own = database.with_name(prefix + machine)
    with ExitStack() as opened:
        fcntl.flock(held := opened.enter_context(own.open("a+")), fcntl.LOCK_SH)
        for other in database.parent.iterdir():
            if other.name.startswith(prefix) and other != own:
                with other.open("a+") as file:
                    try:
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    except BlockingIOError:
                        raise StoreDown(
                            f"a server on another machine is using {database}. To share a store "
                            "between machines, set store.url to a Redis"
                        ) from None
                    other.unlink(missing_ok=True)
        opened.pop_all()
    return held


def _write_durably(path: Path, data: bytes) -> None:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with open(path, "wb", opener=partial(os.open, mode=0o600)) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())
    folder = os.open(path.parent, os.O_RDONLY)
    try:
        os.fsync(folder)
    finally:
        os.close(folder)


def _read_spans(folder: Path, spans: Sequence[Span]) -> list[bytes] | None:
    found = []
    for name, start, stop in spans:
        try:
            with (folder / name).open("rb", buffering=0) as file:
                found.append(os.pread(file.fileno(), stop - start, start))
        except FileNotFoundError:
            return None
    return found


@contextmanager
def _report_faults(location: Location) -> Iterator[None]:
    try:
        yield
    except (OSError, sqlite3.Error) as error:
        path, application, port = location
        where = path or name_default_folder(application, port or 0)
        raise StoreDown(
            f"{where} on the head node cannot be used: {error}. Free its disk, or move the store "
            f"with store.url, store.files_url or {FOLDER_VARIABLE}"
        ) from None
