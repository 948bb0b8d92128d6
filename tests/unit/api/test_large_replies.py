"""A reply costs the ingress a bounded turn of its event loop, however large it is."""

import asyncio
import gc
import time
from dataclasses import replace

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beamsplit.api.http import pieces
from beamsplit.api.http.pieces import LazyList, encode_json, list_pieces
from beamsplit.capabilities import EngineSpec
from beamsplit.generation import Logprob
from beamsplit.pipeline import sampling
from beamsplit.runtime.packed import PackedList
from beamsplit.settings import ModelSettings
from tests.inprocess import serving
from tests.scripted import ScriptedEngine, scripted_model

LONGEST_TURN_S = 0.25
CHAT, COMPLETIONS, RESPONSES = "/v1/chat/completions", "/v1/completions", "/v1/responses"
HELLO = {"messages": [{"role": "user", "content": "Hi"}]}
SCORED_CHAT = HELLO | {"logprobs": True, "top_logprobs": 20}
SCORED_RESPONSE = {"input": "Hi", "top_logprobs": 20, "include": ["message.output_text.logprobs"]}


def score(token_id, count, rank=None):
    return Logprob(token_id, -0.5, tuple((2000 + k, -1.0 - k) for k in range(count)), rank)


class ScoringEngine(ScriptedEngine):
    """Writes 20 tokens a step, and notes the most CPU time between two turns of the loop."""

    longest_turn_s = 0.0
    measuring = None

    async def generate(self, generation):
        self.measuring = self.measuring or asyncio.create_task(self.measure())
        text, asked = self.detokenizer.start(generation), generation.sampling
        ids = list(range(1000, 1020))
        scores = [score(i, asked.logprobs) for i in ids] if asked.logprobs is not None else ()
        prompt = ()
        if generation.scores_prompt:
            prompt = (score(1000, asked.prompt_logprobs, 1),) * (len(generation.token_ids) - 1)
        while True:
            await asyncio.sleep(0)
            delta, prompt = replace(text.feed(ids, scores), prompt_logprobs=prompt), ()
            yield delta
            if delta.finish_reason:
                return

    async def measure(self):
        while True:
            before = time.thread_time()
            await asyncio.sleep(0.002)
            self.longest_turn_s = max(self.longest_turn_s, time.thread_time() - before)


@pytest.fixture(scope="module")
def server():
    engine = f"{__name__}:ScoringEngine"
    model = scripted_model("m", engine=engine, engine_args={"max_model_len": 131_072})
    with pytest.MonkeyPatch.context() as patch, serving({"models": [model]}) as server:
        spec = EngineSpec(engine, unsupported=frozenset())
        patch.setattr(ModelSettings, "spec", property(lambda _: spec))
        assert server.chat(**SCORED_CHAT, model="m", max_tokens=1).status == 200
        # As an ingress does. Otherwise a full collection goes through every library's objects.
        gc.freeze()
        yield server
        gc.unfreeze()


def read(server, path, body):
    with server.open(path, body | {"model": "m"}) as reply:
        assert reply.status == 200
        return reply.read()


LARGE = {
    "chat": (CHAT, SCORED_CHAT | {"n": 32, "max_tokens": 600}),
    "completions": (COMPLETIONS, {"prompt": "Hi", "logprobs": 20, "n": 32, "max_tokens": 600}),
    "echo": (COMPLETIONS, {"prompt": [1000] * 100_000, "echo": True, "logprobs": 1}),
    "prompt_logprobs": (COMPLETIONS, {"prompt": [1000] * 12_000, "prompt_logprobs": 20}),
    "responses": (RESPONSES, SCORED_RESPONSE | {"max_output_tokens": 12_000}),
}


@pytest.mark.parametrize("name", LARGE)
def test_a_large_reply_never_holds_the_event_loop_for_long(server, name):
    engine = server.backend.engines["m"]
    engine.longest_turn_s = 0
    assert len(read(server, *LARGE[name])) > 4_000_000
    assert 0 < engine.longest_turn_s < LONGEST_TURN_S


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, SCORED_CHAT | {"n": 3, "max_tokens": 150, "prompt_logprobs": 2}),
        (COMPLETIONS, {"prompt": ["a b", "é c"], "echo": True, "logprobs": 2, "max_tokens": 150}),
        (RESPONSES, SCORED_RESPONSE | {"max_output_tokens": 150}),
    ],
)
def test_a_reply_in_pieces_equals_one_that_is_written_at_once(server, monkeypatch, path, body):
    def ask(piece_s):
        monkeypatch.setattr(pieces, "PIECE_S", piece_s)
        reply = orjson.loads(read(server, path, body))
        return reply.get("choices") or reply["output"][0]["content"], reply.get("prompt_logprobs")

    assert ask(1e-9) == ask(1e3)


def test_a_whole_reply_has_a_limit_on_its_logprobs(server, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_WHOLE_LOGPROBS", 2 * 21 * 50)
    body = SCORED_CHAT | {"model": "m", "n": 2}
    with server.open(CHAT, body | {"max_completion_tokens": 51}) as refusal:
        error = orjson.loads(refusal.read())["error"]
    assert (refusal.status, error["param"]) == (400, "max_completion_tokens")
    assert all(figure in error["message"] for figure in ("is 51", "2,100", "50 tokens"))
    unstated = orjson.loads(read(server, CHAT, body))
    assert unstated["usage"]["completion_tokens"] == 100
    assert {choice["finish_reason"] for choice in unstated["choices"]} == {"length"}
    assert read(server, CHAT, body | {"max_tokens": 51, "stream": True}).endswith(b"[DONE]\n\n")


def make_lazy(value):
    if isinstance(value, dict):
        return {key: make_lazy(item) for key, item in value.items()}
    if isinstance(value, list):
        return LazyList(lambda: map(make_lazy, value), len(value), pieces.PIECE_S / 2)
    return value


TEXTS = st.text("\0[],a", max_size=3)


@settings(derandomize=True, deadline=None)
@given(st.recursive(TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner)))
def test_lazy_lists_are_written_as_lists_are(value):
    assert b"".join(list_pieces(encode_json(make_lazy(value)))) == orjson.dumps(value)


def test_a_packed_list_gives_back_what_it_was_given():
    scores = [Logprob(n, -np.inf if n % 7 else -0.1, ((n, -2.5),), n or None) for n in range(200)]
    packed = PackedList(Logprob)
    for start in range(0, 200, 50):
        packed.extend(scores[start : start + 50])
    assert (len(packed), list(packed)) == (200, scores)
