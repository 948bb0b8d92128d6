"""What a first tool call would wait for is done before a replica is ready."""

from collections import defaultdict, deque

import pytest

from beamsplit.engines.warmup import warm_grammars
from beamsplit.errors import InvalidRequest
from beamsplit.generation import Delta
from beamsplit.pipeline.gateway import Gateway
from beamsplit.pipeline.preparation import compiler
from beamsplit.settings import ModelSettings, parse_settings
from tests.inprocess import LocalBackend, recording_metrics
from tests.scripted import ENGINE, scripted_model


class Engine:
    def __init__(self, fails=False):
        self.asked, self.fails = [], fails

    async def generate(self, generation):
        self.asked.append(generation)
        if self.fails:
            raise InvalidRequest("No grammars here.")
        yield Delta("a", (1,), finish_reason="length")


@pytest.mark.parametrize(("name", "count"), [("vllm", 1), ("transformers", 1), (ENGINE, 0)])
async def test_a_built_in_engine_is_asked_for_one_token_under_a_grammar(name, count):
    await warm_grammars(engine := Engine(), ModelSettings(**scripted_model(engine=name)))
    asked = [(each.sampling.max_tokens, bool(each.grammar)) for each in engine.asked]
    assert asked == [(1, True)] * count


async def test_a_failed_warm_up_does_not_fail_the_start(caplog):
    await warm_grammars(Engine(fails=True), ModelSettings(**scripted_model(engine="vllm")))
    assert "No grammars here." in caplog.text


async def test_an_ingress_starts_with_a_grammar_worker_and_each_vocabulary(monkeypatch):
    monkeypatch.setattr(compiler, "_idle", deque())
    settings = parse_settings({"models": [scripted_model("m")]})
    gateway = Gateway(settings, LocalBackend(settings), recording_metrics(defaultdict(list)))
    await gateway.warm()
    (worker,) = compiler._idle
    assert worker.is_alive
    worker.kill()
    assert "vocabulary" in vars((await gateway.catalogue.load("m")).checkpoint)
