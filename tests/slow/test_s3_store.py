"""Files in a real S3 server, SeaweedFS, on loopback."""

import hashlib
import random
import tracemalloc

import pytest
from obstore.store import from_url

from beamsplit.errors import Unavailable
from beamsplit.settings import StoreSettings
from beamsplit.store.shared import SharedObjects
from beamsplit.store.store import Store, StoreIdentity
from tests.suites.records import RecordsContract, stream
from tests.support.s3 import s3_server

FILES_URL = "s3://bucket/folder"


@pytest.fixture(scope="module", autouse=True)
def s3(tmp_path_factory):
    with s3_server(tmp_path_factory.mktemp("s3")):
        yield


class TestInS3(RecordsContract):
    @pytest.fixture
    def url(self):
        return None

    @pytest.fixture
    def files_url(self):
        return FILES_URL


def open_store(files_url):
    return Store(StoreSettings(files_url=files_url), SharedObjects(), StoreIdentity())


@pytest.mark.parametrize("place", ["bucket", "folder"])
async def test_a_file_of_512_mb_passes_through_in_little_memory(place, tmp_path):
    store = open_store(FILES_URL if place == "bucket" else str(tmp_path))
    sent, received, block = hashlib.sha1(), hashlib.sha1(), random.Random(0).randbytes(10**6 - 3)

    async def make_chunks():
        for number in range(512):
            sent.update(chunk := b"%03d" % number + block)
            yield chunk

    def measure_stored():
        source = from_url(FILES_URL if place == "bucket" else tmp_path.as_uri())
        return sum(o["size"] for page in source.list() for o in page if file.name in o["path"])

    tracemalloc.start()
    file = await store.files.write("a", make_chunks())
    async for piece in store.files.read(file):
        received.update(piece)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (received.digest(), measure_stored()) == (sent.digest(), 512 * 10**6)
    assert peak < 32 * 2**20
    await store.files.discard(file)
    assert measure_stored() == 0


async def test_a_refusal_is_a_503_whose_cause_is_logged_without_the_secret(monkeypatch, caplog):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong-secret")
    with pytest.raises(Unavailable):
        await open_store(FILES_URL).files.write("a", stream(b"private"))
    assert f"{FILES_URL} failed with PermissionDeniedError" in caplog.text
    assert "wrong-secret" not in caplog.text and "private" not in caplog.text
