"""A reply costs the ingress a bounded turn of its event loop, however large it is."""

import re
from dataclasses import replace

import numpy as np
import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from beamsplit.api.http import pieces
from beamsplit.api.http.pieces import LazyList, encode_json, list_pieces
from beamsplit.generation import Delta, Logprob, merge_deltas
from beamsplit.pipeline import sampling
from beamsplit.runtime.packed import HeldChoice, PackedList
from benchmarks.replies import (
    CHAT,
    COMPLETIONS,
    REPLIES,
    RESPONSES,
    SCORED_CHAT,
    SCORED_RESPONSE,
    measure_reply,
    read_reply,
    score,
    serving_instantly,
)

LONGEST_TURN_S = 0.25


@pytest.fixture(scope="module")
def server():
    with serving_instantly() as server:
        yield server


@pytest.mark.parametrize(
    ("name", "stream"),
    [
        ("Chat: 32 choices of N tokens, with 20 alternatives", False),
        ("Completions: the same", False),
        ("Responses: N tokens, with 20 alternatives", False),
        ("Responses: N tokens, with 20 alternatives", True),
    ],
)
def test_many_logprobs_never_hold_the_event_loop_for_long(server, name, stream):
    """Written at once, each of these takes several times the limit."""
    cost = measure_reply(server, REPLIES[name], REPLIES[name].size * 2 // 5, stream)
    assert cost.size > 10_000_000
    assert 0 < cost.longest_turn_s < LONGEST_TURN_S


@pytest.mark.parametrize("name", [name for name in REPLIES if re.search("echo|prompt|Embed", name)])
def test_the_largest_inputs_come_back_without_holding_the_event_loop(server, name):
    reply = REPLIES[name]
    cost = measure_reply(server, reply, reply.size, reply.streams)
    assert cost.size > 5_000_000
    assert b"error" not in cost.ending
    assert 0 < cost.longest_turn_s < LONGEST_TURN_S


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (CHAT, SCORED_CHAT | {"n": 3, "max_tokens": 150, "prompt_logprobs": 2}),
        (COMPLETIONS, {"prompt": ["a b", "é c"], "echo": True, "logprobs": 2, "max_tokens": 150}),
        (RESPONSES, SCORED_RESPONSE | {"max_output_tokens": 150}),
        ("/v1/embeddings", {"model": "wide", "input": ["a", "b", "c"]}),
    ],
)
def test_a_reply_in_pieces_equals_one_that_is_written_at_once(server, monkeypatch, path, body):
    def ask(piece_s):
        monkeypatch.setattr(pieces, "PIECE_S", piece_s)
        reply = orjson.loads(read_reply(server, path, body))
        lists = reply.get("choices") or reply.get("data") or reply["output"][0]["content"]
        return lists, reply.get("prompt_logprobs")

    assert ask(1e-9) == ask(1e3)


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (COMPLETIONS, {"prompt": "a b", "echo": True, "logprobs": 2, "max_tokens": 50}),
        (RESPONSES, SCORED_RESPONSE | {"max_output_tokens": 50}),
    ],
)
def test_a_stream_in_pieces_equals_one_that_is_written_at_once(server, monkeypatch, path, body):
    def ask(piece_s):
        monkeypatch.setattr(pieces, "PIECE_S", piece_s)
        stream = read_reply(server, path, body | {"stream": True})
        return re.sub(rb'"(id|item_id|created|\w+_at)":[^,]*', b"", stream)

    assert ask(1e-9) == ask(1e3)


async def test_a_held_choice_is_replayed_whole_in_short_runs():
    deltas = [Delta(f" {n}", (n,), (score(n, 2),)) for n in range(1000)]
    deltas[0] = replace(deltas[0], cached_tokens=3, prompt_logprobs=(score(1, 1, 2),))
    deltas.append(Delta(finish_reason="stop", stop_string="END"))
    held, runs = HeldChoice(), []
    for delta in deltas:
        held.add(delta)
    await held.replay(runs.append)
    assert (held.tokens, len(runs), merge_deltas(runs)) == (1000, 4, merge_deltas(deltas))


def test_a_whole_reply_has_a_limit_on_its_logprobs(server, monkeypatch):
    monkeypatch.setattr(sampling, "MAX_WHOLE_LOGPROBS", 2 * 21 * 50)
    body = SCORED_CHAT | {"model": "text", "n": 2}
    with server.open(CHAT, body | {"max_completion_tokens": 51}) as refusal:
        error = orjson.loads(refusal.read())["error"]
    assert (refusal.status, error["param"]) == (400, "max_completion_tokens")
    assert all(figure in error["message"] for figure in ("is 51", "2,100", "50 tokens"))
    unstated = orjson.loads(read_reply(server, CHAT, body))
    assert unstated["usage"]["completion_tokens"] == 100
    assert {choice["finish_reason"] for choice in unstated["choices"]} == {"length"}
    assert read_reply(server, CHAT, body | {"max_tokens": 51, "stream": True}).endswith(
        b"[DONE]\n\n"
    )


def make_lazy(value):
    if isinstance(value, dict):
        return {key: make_lazy(item) for key, item in value.items()}
    if isinstance(value, list):
        return LazyList(lambda: map(make_lazy, value), len(value), pieces.PIECE_S / 2)
    return value


TEXTS = st.text("\0[],a", max_size=3)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(st.recursive(TEXTS, lambda inner: st.lists(inner) | st.dictionaries(TEXTS, inner)))
def test_lazy_lists_are_written_as_lists_are(value):
    assert b"".join(list_pieces(encode_json(make_lazy(value)))) == orjson.dumps(value)


def test_a_packed_list_gives_back_what_it_was_given():
    scores = [Logprob(n, -np.inf if n % 7 else -0.1, ((n, -2.5),), n or None) for n in range(200)]
    packed = PackedList(Logprob)
    for start in range(0, 200, 50):
        packed.extend(scores[start : start + 50])
    assert (len(packed), list(packed)) == (200, scores)
