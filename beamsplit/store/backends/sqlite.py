"""Keeps rows in one table of an SQLite file."""

import sqlite3
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

from beamsplit.store.backend import READ_BYTES

# How long to wait for another process that has the file, such as a backup.
BUSY_S = 3
PRAGMAS = (
    "auto_vacuum = FULL",
    "journal_mode = WAL",
    "synchronous = FULL",
    "secure_delete = ON",
    "journal_size_limit = 67108864",
)

Writes = tuple[
    Mapping[str, bytes | None], Mapping[str, int], Mapping[str, bytes | None], Mapping[str, int]
]


class SqliteTable:
    """Does what `Rows` describes, on a thread of its own."""

    def __init__(self, path: Path, name: str) -> None:
        if not path.exists():
            path.touch(0o600)
        self._name = '"{}"'.format(f"rows of {name}".replace('"', '""'))
        self._db = sqlite3.connect(path, BUSY_S, isolation_level=None, check_same_thread=False)
        for pragma in PRAGMAS:
            self._db.execute(f"PRAGMA {pragma}")
        self._db.execute(f"CREATE TABLE IF NOT EXISTS {self._name} (key TEXT PRIMARY KEY, value)")
        self._thread = ThreadPoolExecutor(1, "sqlite")
        self._waiting: deque[tuple[Writes, Future[bool]]] = deque()
        self._has_erased = False

    def get(self, keys: Sequence[str]) -> Future[list[bytes | None]]:
        return self._thread.submit(self._get, keys)

    def scan(self, after: str, before: str, limit: int, is_reversed: bool) -> Future[list[str]]:
        order = "DESC" if is_reversed else "ASC"
        query = (
            f"SELECT key FROM {self._name} WHERE key > ? AND key < ? ORDER BY key {order} LIMIT ?"
        )
        return self._thread.submit(
            lambda: [key for (key,) in self._db.execute(query, (after, before, limit))]
        )

    def commit(self, writes: Writes) -> Future[bool]:
        done: Future[bool] = Future()
        self._waiting.append((writes, done))
        self._thread.submit(self._commit_waiting)
        return done

    def _get(self, keys: Sequence[str]) -> list[bytes | None]:
        values, size = [], 0
        for key in keys:
            values.append(value := self._read(key))
            if (size := size + len(value or b"")) >= READ_BYTES:
                break
        return values

    def _commit_waiting(self) -> None:
        """Commits all that wait in one transaction, so that they share one sync of the disk."""
        taken = [self._waiting.popleft() for _ in range(len(self._waiting))]
        if not (group := [(w, done) for w, done in taken if done.set_running_or_notify_cancel()]):
            return
        try:
            with self._db:
                self._db.execute("BEGIN IMMEDIATE")
                results = [self._apply(writes) for writes, _ in group]
        except Exception as error:
            for _, done in group:
                done.set_exception(error)
            return
        if self._has_erased:
            self._empty_journal()
        for (_, done), result in zip(group, results, strict=True):
            done.set_result(result)

    def _apply(self, writes: Writes) -> bool:
        expect, at_least, put, add = writes
        if any(self._read(key) != value for key, value in expect.items()) or any(
            int(self._read(key) or 0) < least for key, least in at_least.items()
        ):
            return False
        for key, value in put.items():
            self._write(key, value)
            self._has_erased |= value is None
        for key, amount in add.items():
            total = int(self._read(key) or 0) + amount
            self._write(key, b"%d" % total if total else None)
        return True

    def _empty_journal(self) -> None:
        """Empties the journal, which still holds what was deleted.

        It does not wait for another process's reader. The next commit tries again."""
        with suppress(sqlite3.Error):
            self._db.execute("PRAGMA busy_timeout = 0")
            self._has_erased = self._db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0] > 0
        self._db.execute(f"PRAGMA busy_timeout = {BUSY_S * 1000}")

    def _read(self, key: str) -> bytes | None:
        row = self._db.execute(f"SELECT value FROM {self._name} WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def _write(self, key: str, value: bytes | None) -> None:
        if value is None:
            self._db.execute(f"DELETE FROM {self._name} WHERE key = ?", (key,))
        else:
            self._db.execute(
                f"INSERT INTO {self._name} VALUES (?, ?) "
                "ON CONFLICT (key) DO UPDATE SET value = excluded.value",
                (key, value),
            )
