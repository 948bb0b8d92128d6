"""The store in SQLite and a folder, as it is by default."""

import asyncio
import signal
import sqlite3
import stat
import subprocess
import sys
from contextlib import closing

import msgspec
import pytest

from beamsplit.errors import ConfigError, Unavailable
from beamsplit.settings import StoreSettings, parse_settings
from beamsplit.store.backends import disk
from beamsplit.store.backends.disk import FOLDER_VARIABLE
from beamsplit.store.shared import SharedObjects
from beamsplit.store.store import Store, StoreIdentity
from beamsplit.store.table import Transaction
from tests.scripted import scripted_model
from tests.servers import ROOT
from tests.suites.records import RecordsContract, read_whole, recall, say, stream
from tests.suites.store import StoreContract, respond, storing

WRITER = """
import asyncio, itertools
from beamsplit.settings import StoreSettings
from beamsplit.store.shared import SharedObjects
from beamsplit.store.responses import Turn
from beamsplit.store.store import Store, StoreIdentity

async def write(store, name):
    for n in itertools.count():
        turn = Turn(b'{"id":1}', b"[]", b'[{"text":"%s"}]' % (b"%d" % n * 900), b"[]")
        await store.responses.write(f"{name}{n}", "a", turn)
        print(name, n, flush=True)

async def main():
    store = Store(StoreSettings(), SharedObjects(), StoreIdentity("app", 8000))
    await asyncio.gather(*(write(store, name) for name in "abcd"))

asyncio.run(main())
"""


class TestInSqlite(StoreContract, RecordsContract):
    @pytest.fixture(scope="class")
    @classmethod
    def url(cls):
        return None


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path))
    return tmp_path


def open_server(application="app", port=8000, **settings):
    return Store(StoreSettings(**settings), SharedObjects(), StoreIdentity(application, port))


def read_disk(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


async def test_what_was_acknowledged_survives_kill_9(home):
    writer = await asyncio.create_subprocess_exec(
        sys.executable, "-c", WRITER, stdout=subprocess.PIPE, cwd=ROOT
    )
    lines = [await writer.stdout.readline() for _ in range(50)]
    writer.send_signal(signal.SIGKILL)
    lines += (await writer.communicate())[0].split(b"\n")[:-1]
    store = open_server()
    for name, n in (line.decode().split() for line in lines):
        assert await recall(store, name + n) == [n * 900]


async def test_the_default_folder_is_the_users_alone(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    for variable in (FOLDER_VARIABLE, "XDG_DATA_HOME"):
        monkeypatch.delenv(variable, raising=False)
    store = open_server("my/app")
    await store.files.write("a", stream(b"data"))
    folder = tmp_path / ".local/share/beamsplit/my%2Fapp-8000"
    paths = [folder, *folder.glob("store.db*"), *folder.glob("files/*")]
    assert [stat.S_IMODE(path.stat().st_mode) for path in paths] == [0o700] + [0o600] * 4


async def test_two_servers_of_one_user_never_share_the_default_store(home, caplog):
    await say(first := open_server(), "r", "Hi")
    assert await recall(open_server(port=8001), "r") is None
    assert await recall(open_server("other"), "r") is None
    # As on two machines that mount one home folder.
    with pytest.raises(Unavailable):
        await recall(open_server(), "r")
    assert f"another server with the same application name and port is using {home}" in caplog.text
    assert await recall(first, "r") == ["Hi"]


async def test_a_named_database_is_shared_only_within_one_machine(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(disk, "BOOT_ID", boot_id := tmp_path / "boot_id")
    boot_id.write_text("first")
    url, heads = f"sqlite://{tmp_path}/s.db", [SharedObjects(), SharedObjects()]
    first, near = (Store(StoreSettings(url=url), head, StoreIdentity("app")) for head in heads)
    await say(first, "r", "Hi")
    assert await recall(near, "r") == ["Hi"]
    boot_id.write_text("second")
    far = open_server(url=url)
    for shared in heads:
        with pytest.raises(Unavailable):
            await recall(far, "r")
        shared._objects[disk.HeadDisk]._locks.close()
    assert "a server on another machine is using" in caplog.text
    assert await recall(far, "r") == ["Hi"]


async def test_a_full_disk_is_named_and_loses_nothing_that_was_stored(caplog):
    store = Store(StoreSettings(), head := SharedObjects(), StoreIdentity())
    await say(store, "r1", "Hi")
    (table,) = head._objects[disk.HeadDisk]._tables.values()
    table._db.execute("PRAGMA max_page_count = 20")
    with pytest.raises(Unavailable):
        await say(store, "r2", "x" * 10**6)
    assert "disk is full" in caplog.text
    await say(store, "r3", "Bye", "r1")
    assert (await recall(store, "r2"), await recall(store, "r3")) == (None, ["Hi", "ok", "Bye"])


async def test_deleting_takes_the_bytes_off_the_disk(home):
    store, secrets = open_server(), ["first secret", "second secret" * 9000]
    await say(store, "r1", secrets[0])
    await say(store, "r2", secrets[1], "r1")
    await store.responses.delete("r2", "a")
    assert b"first secret" in read_disk(home) and b"second secret" not in read_disk(home)
    await store.responses.delete("r1", "a")
    assert b"secret" not in read_disk(home)
    assert len(read_disk(home)) < 100_000


async def test_a_named_database_has_its_files_beside_it_and_can_be_backed_up_in_use(tmp_path):
    store = open_server(port=None, url=f"sqlite://{tmp_path}/new/s.db")
    file = await store.files.write("a", stream(b"data"))
    await say(store, "r", "Hi")
    with closing(sqlite3.connect(tmp_path / "new/s.db")) as live:
        live.execute("VACUUM INTO ?", [str(tmp_path / "copy.db")])
    copy = open_server(url=f"sqlite:///{tmp_path}/copy.db", files_url=f"{tmp_path}/new/s.db.files")
    assert (await recall(copy, "r"), await read_whole(copy, file)) == (["Hi"], b"data")


def test_a_database_that_cannot_be_opened_fails_only_what_needs_it(tmp_path, caplog):
    (path := tmp_path / "s.db").write_text("This is not a database. " * 100)
    with storing(url=f"sqlite://{path}") as server:
        assert respond(server, "private").json["store"] is False
        assert respond(server, store=True).error["code"] == "store_unavailable"
        assert f"{path} on the head node cannot be used: file is not a database" in caplog.text
        assert "private" not in caplog.text
        path.unlink()
        assert respond(server).json["store"] is True


async def test_a_response_of_a_later_version_is_reported():
    store, row = open_server(port=None), msgspec.msgpack.encode({"version": 3, "owner": "a"})
    await store.table.commit(Transaction(put={"response/r": row}))
    assert await recall(store, "r", "b") is None
    with pytest.raises(Unavailable, match="version 3"):
        await recall(store, "r")


@pytest.mark.parametrize("limit", ["ttl_s", "max_bytes"])
def test_a_limit_of_zero_keeps_nothing(limit):
    with storing(**{limit: 0}) as server:
        response = respond(server, store=True).json
        assert response["store"] is False
        assert (
            "Nothing is stored" in server.send(f"/v1/responses/{response['id']}").error["message"]
        )


@pytest.mark.parametrize(
    ("key", "url"),
    [
        ("url", "http://:secret@host"),
        ("url", "sqlite://secret.db"),
        ("files_url", "s3://key:secret@bucket"),
        ("files_url", "secret/relative"),
    ],
)
def test_a_bad_url_is_refused_without_showing_its_password(key, url):
    with pytest.raises(ConfigError, match=rf"args\.store\.{key}: write it as") as error:
        parse_settings({"models": [scripted_model()], "store": {key: url}})
    assert "secret" not in str(error.value)
