"""Every route's body is bounded in size, structure, time and memory before it is parsed."""

import asyncio
import gzip
import http.client
import json
from collections import defaultdict
from contextlib import closing

import pytest
import zstandard
from fastapi.routing import APIRoute
from hypothesis import given
from hypothesis import strategies as st

from beamsplit.api import app as application
from beamsplit.api.http import body, structure
from beamsplit.api.http.compression import STEP_BYTES, Decompressor
from beamsplit.errors import InvalidRequest, TooLarge, quote
from beamsplit.prompts.tokens import Tokens
from beamsplit.runtime.memory import MemoryPool
from beamsplit.settings import IngressSettings
from tests.inprocess import serving
from tests.scripted import say, scripted_model
from tests.servers import eventually
from tests.support.downloads import SMOLLM, downloaded

CHAT = "/v1/chat/completions"
LIMITS = {"max_body_bytes": 8_000_000, "body_memory_bytes": 10_000_000}
HELLO = json.dumps({"messages": say("Hello")}).encode()
JSON_VALUES = st.recursive(
    st.none() | st.integers() | st.text('"\\[{,:é\n', max_size=12),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('"\\[{,:a', max_size=6), inner),
    max_leaves=12,
)


@pytest.fixture(scope="module")
def server():
    downloaded(SMOLLM)
    with serving({"models": [scripted_model()], "ingress": LIMITS}) as endpoint:
        yield endpoint


def padded(size):
    return json.dumps({"messages": say("Hello"), "junk": "A" * size}).encode()


def started_upload(server, declared, sent):
    connection = http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)
    headers = {"Content-Type": "application/json", "Content-Length": declared}
    connection.request("POST", CHAT, b" " * sent, headers)
    return closing(connection)


def counted(value):
    """An empty container counts as if it held a value."""
    if not isinstance(value, list | dict):
        return 1, 0
    items = (
        [*[*value] * structure.KEY_VALUES, *value.values()] if isinstance(value, dict) else value
    )
    counts = [(1 if items else 2, 1), *map(counted, items)]
    return tuple(map(sum, zip(*counts, strict=True)))


@given(value=JSON_VALUES, slice_bytes=st.integers(1, 9))
def test_values_are_counted_as_a_parser_finds_them_wherever_slices_end(value, slice_bytes):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(structure, "SLICE_BYTES", slice_bytes)
        found = structure.check_structure(json.dumps(value).encode(), IngressSettings())
    assert found == counted(value)


@given(value=JSON_VALUES)
def test_a_value_is_quoted_as_repr_writes_it(value):
    assert quote([value], 10**6) == repr([value])
    assert quote([value], 20).removesuffix("…") == repr([value])[:20]


def test_huge_integers_count_by_their_digits():
    with pytest.raises(TooLarge, match="2,000,000 JSON values"):
        structure.check_structure(b"[%b]" % b",".join([b"7" * 4000] * 600), IngressSettings())


def test_every_route_refuses_a_huge_structure_without_parsing_it(server, monkeypatch):
    described = server.send("/openapi.json").json["paths"]
    paths = [path for path, methods in described.items() if "post" in methods]
    # Its requests are held to these limits one by one, which the tests of batches show.
    paths.remove("/v1/messages/batches")
    assert len(paths) >= 4
    monkeypatch.setattr(body, "from_json", None)
    for path in paths:
        for item, count, setting in ((b"[]", 200_000, "containers"), (b"0", 2_000_000, "values")):
            answer = server.send(path, b'{"junk": [%b]}' % b",".join([item] * count))
            assert answer.status == 413, path
            assert f"limit of {count:,} JSON" in answer.text
            assert f"ingress.max_body_{setting}" in answer.text


@pytest.mark.parametrize(
    ("path", "field", "status"),
    [
        (CHAT, "messages", 400),
        ("/v1/completions", "prompt", 400),
        ("/v1/responses", "input", 400),
        ("/v1/messages", "messages", 400),
        ("/v1/messages/count_tokens", "messages", 413),
        ("/tokenize", "messages", 413),
        ("/tokenize", "prompt", 413),
    ],
)
def test_no_route_tokenises_a_text_over_the_limit(server, monkeypatch, path, field, status):
    assert server.send(CHAT, HELLO).status == 200  # Loading the model tokenises.
    monkeypatch.setattr(Tokens, "encode", None)
    text = "word " * 1_000_000
    value = [{"role": "user", "content": text}] if field == "messages" else text
    answer = server.send(path, {"model": "scripted", field: value, "max_tokens": 1})
    assert answer.status == status
    assert "4,000,000 (ingress.max_prompt_characters)" in answer.text


def test_every_route_with_a_body_is_a_body_route():
    protocols, _ = application.create_app.__defaults__
    routes = [route for each in protocols for router in each.routers for route in router.routes]
    kinds = {type(route) for route in routes if isinstance(route, APIRoute) and route.body_field}
    assert kinds == {body.BodyRoute}


def test_punctuation_in_text_is_not_structure(server):
    assert server.chat(messages=say("Hi"), junk='[{"a": [], "b": {}}],' * 300_000).status == 200


def test_validation_stops_at_the_first_wrong_item_and_leaves_the_event_loop(server, monkeypatch):
    seen, invalid_body = defaultdict(list), body.explain_invalid_body

    def watched(faults, value):
        seen[asyncio._get_running_loop()].extend(faults)
        return invalid_body(faults, value)

    monkeypatch.setattr(body, "explain_invalid_body", watched)
    wrong = {"role": "user", "content": [{"type": 7}] * 3}
    answer = server.chat(messages=[*say("Hi"), *[wrong] * 5000])
    assert (answer.status, answer.error["param"]) == (400, "messages[1].content[0].type")
    ((loop, faults),) = seen.items()
    assert loop is None
    assert len(faults) < 5


def test_uploads_share_a_budget_that_small_requests_still_fit(server, monkeypatch):
    large, sizes, resize = padded(3_500_000), [], MemoryPool.resize
    monkeypatch.setattr(MemoryPool, "resize", lambda *a: resize(*a) or sizes.append(a[1]))
    with started_upload(server, 4_000_000, 3_900_000):
        eventually(lambda: 3_900_000 in sizes)
        answer = server.send(CHAT, large)
        assert (answer.status, answer.headers["retry-after"]) == (429, "1")
        assert "10,000,000 (ingress.body_memory_bytes)" in answer.error["message"]
        assert server.send(CHAT, padded(1_000_000)).status == 200
    eventually(lambda: server.send(CHAT, large).status == 200)


def test_a_declared_length_alone_holds_no_memory(server):
    with started_upload(server, 7_000_000, 10):
        assert server.send(CHAT, padded(7_000_000)).status == 200


def test_a_client_that_sends_all_of_a_body_before_it_reads_sees_the_refusal(server):
    answer = server.send(CHAT, padded(40_000_000))
    assert answer.status == 413
    assert "8,000,000 (ingress.max_body_bytes)" in answer.error["message"]


def test_an_upload_that_stalls_gets_408():
    with (
        serving({"models": [scripted_model()], "ingress": {"body_timeout_s": 0.05}}) as server,
        started_upload(server, 100, 10) as connection,
    ):
        response = connection.getresponse()
        assert response.status == 408
        assert b"0.05 s (ingress.body_timeout_s)" in response.read()


COMPRESSORS = {"gzip": gzip.compress, "zstd": zstandard.compress}


@pytest.mark.parametrize("encoding", COMPRESSORS)
def test_a_compressed_body_is_decoded_within_the_size_limit(server, encoding):
    compress, headers = COMPRESSORS[encoding], {"Content-Encoding": encoding.upper()}
    in_two = compress(HELLO[:9]) + compress(HELLO[9:])
    for data in (compress(HELLO), in_two, compress(padded(7_000_000)), HELLO):
        assert server.send(CHAT, data, headers).json["choices"][0]["message"]["content"] == "Hello"
    assert server.send(CHAT, compress(padded(9_000_000)), headers).status == 413
    assert server.send(CHAT, compress(b"[%b]" % (b"[]," * 10**6)), headers).status == 413
    assert server.send(CHAT, compress(HELLO)[:-12], headers).status == 400
    assert f"not valid {encoding}" in server.send(CHAT, b"neither", headers).error["message"]


def test_another_encoding_is_named_unless_the_body_is_plain(server):
    answer = server.send(CHAT, b"\x1b\x03", {"Content-Encoding": "br"})
    assert (answer.status, "'br' is not supported" in answer.error["message"]) == (400, True)
    assert server.send(CHAT, HELLO, {"Content-Encoding": "UTF-8"}).status == 200


def test_endless_padding_is_not_read_to_its_end():
    skippable_frame = b"\x50\x2a\x4d\x18" + (60_000).to_bytes(4, "little") + bytes(60_000)
    padding = skippable_frame * (2 * STEP_BYTES // 60_000)
    with pytest.raises(InvalidRequest, match="much larger than what it decodes to"):
        Decompressor(padding + zstandard.compress(HELLO), "zstd").step()
