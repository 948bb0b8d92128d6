import time
from contextlib import contextmanager
from types import SimpleNamespace

import anthropic
import pytest

from beamsplit.admission.states import Queue
from beamsplit.jobs import batch_run, worker
from beamsplit.store import records
from tests.inprocess import serving
from tests.scripted import scripted_model
from tests.support.batches import GatedBackend
from tests.support.templates import real_templates, save_byte_model
from tests.support.tiny_retrieval import on_transformers, tiny_embedder
from tests.tiny import tiny_checkpoint

SLOTS = 12


@pytest.fixture(autouse=True)
def short_waits(monkeypatch):
    monkeypatch.setattr(worker, "RENEW_S", 0.05)
    monkeypatch.setattr(batch_run, "SAVE_S", 0.02)


@pytest.fixture(scope="package")
def text_model(tmp_path_factory):
    """A real template, in which a byte is a token."""
    source = save_byte_model(tmp_path_factory.mktemp("qwen3"), real_templates()["qwen3"])
    return scripted_model("text", source=source)


@pytest.fixture(scope="package")
def running(text_model, tmp_path_factory):
    models = [
        text_model,
        scripted_model("vision", source=str(tiny_checkpoint("qwen2-vl"))),
        on_transformers("embed", tiny_embedder(tmp_path_factory.mktemp("embed"))),
    ]
    with serving({"models": models}, GatedBackend, queue_of=lambda _: Queue(0, 4, SLOTS)) as server:
        server.claude = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        yield server


@pytest.fixture
def server(running):
    yield running
    running.backend.allowed = float("inf")
    running.backend.generations.clear()


@pytest.fixture
def lapse_leases(monkeypatch):
    """Leases lapse only when this moves their clock on, never because the machine is busy."""
    skipped_s = []
    monkeypatch.setattr(worker, "LEASE_S", 100)
    monkeypatch.setattr(records, "time", SimpleNamespace(time=lambda: time.time() + sum(skipped_s)))
    return lambda: skipped_s.append(worker.LEASE_S)


@pytest.fixture
def start_ingress(text_model, tmp_path, lapse_leases):
    """Each ingress that this starts shares one store. Leaving its context kills it."""
    args = {"models": [text_model], "store": {"url": f"sqlite:///{tmp_path}/store.db"}}

    @contextmanager
    def start(**changes):
        with serving(args | changes, GatedBackend, takes_over=True) as server:
            yield server
        lapse_leases()

    return start
