"""What the replicas of two versions of the code send each other while they overlap."""

import asyncio
import pickle
from unittest import mock

import pytest
from cachetools import LRUCache

from beamsplit.admission.ledger import Ledger
from beamsplit.generation import Document, Page
from beamsplit.settings import ModelSettings
from beamsplit.store.backends.disk import HeadDisk
from beamsplit.store.memory import MemoryBackend
from deployments.cluster import store
from deployments.media import MediaReplica
from tests.cluster.snapshots import model, replica, snapshot
from tests.tiny import tiny_checkpoint


async def test_only_the_stores_actor_is_shared_by_two_versions_of_the_code(monkeypatch):
    async def say_name(actor, *arguments):
        return actor.name

    async def find_actor(code, kind):
        monkeypatch.setattr(store, "hash_code", lambda: code)
        return await store.SharedActors("app", "r").call(kind, "method")

    monkeypatch.setattr(store.NamedActor, "call", say_name)
    assert {await find_actor(code, HeadDisk) for code in "12"} == {"store of app"}
    assert len({"store of app", *[await find_actor(code, Ledger) for code in "12"]}) == 3


def test_the_class_that_the_releases_actor_knows_keeps_its_name():
    assert b"beamsplit.store.memory\nMemoryBackend" in pickle.dumps(MemoryBackend, protocol=0)


@pytest.mark.parametrize("old_ingresses", [0, 1])
async def test_an_old_actor_is_ended_only_after_its_last_ingress(monkeypatch, old_ingresses):
    names = ["store of app", "counts of app@old", "counts of app@new", "counts of app2@old"]
    ray = mock.Mock(get_actor=lambda name, namespace: name)
    ray.util.list_named_actors.return_value = [{"name": n, "namespace": "beamsplit"} for n in names]
    monkeypatch.setattr(store, "ray", ray)
    monkeypatch.setattr(store, "hash_code", lambda: "new")
    ingress = model("ingress", replica(), *[replica(old=True, state="STOPPING")] * old_ingresses)
    actors = [store.SharedActors("app", each.id) for each in ingress.replicas]
    await asyncio.gather(*(each.stop_other_versions(snapshot(ingress)) for each in actors))
    assert ray.kill.mock_calls == ([] if old_ingresses else [mock.call("counts of app@old")])


async def test_the_media_tier_takes_settings_that_lack_its_newer_fields():
    sent = ModelSettings(name="m", source=str(tiny_checkpoint("qwen2-vl")))
    for newer in ("truncate", "tokenizer_revision", "chat_template_kwargs"):
        del vars(sent)[newer]
    media = mock.Mock(_checkpoints=LRUCache(1))
    assert (await MediaReplica._load_checkpoint(media, sent)).family.images


def test_a_document_that_lacks_its_newer_fields_gets_their_defaults(monkeypatch):
    monkeypatch.setattr(Page, "__getstate__", lambda page: ["digest", 1, 2, 3, "Text.", False])
    monkeypatch.setattr(Document, "__getstate__", lambda document: [document.pages, ""])
    document = Document((Page("digest", 1, 2, 3, "Text."),))
    assert pickle.loads(pickle.dumps(document)) == document
