"""JSONL as people save it is read, a bad line is named, and lines are ordered by their prefixes."""

import gzip
import json
import random
import tracemalloc
from contextlib import closing
from functools import partial
from itertools import groupby

import pytest

from beamsplit.api.batches.openai import OpenAiFormat
from beamsplit.jobs.lines import BatchInput
from beamsplit.settings import IngressSettings
from tests.support.batches import CHAT, make_line, make_sayings, write_jsonl

LINES = [make_line(name, {"messages": f"{name} \u2028 \x85 😀"}) for name in ("é", "日本", "z")]
TEXT = write_jsonl(LINES).decode()


async def load(*pieces, most_lines=50_000):
    async def read():
        for piece in pieces:
            yield piece

    lines = BatchInput(partial(OpenAiFormat().parse_line, CHAT, IngressSettings()), most_lines)
    await lines.load(read())
    return lines


@pytest.mark.parametrize(
    "data",
    [
        TEXT.encode("utf-8-sig"),
        TEXT.replace("\n", "\r\n").encode("utf-16"),
        TEXT.encode("utf-16-be"),
        TEXT.replace("\n", "\r").encode(),
        f"\n \t\n{TEXT}".replace("}\n", "}  \r\n\r\n").encode(),
        TEXT.rstrip("\n").encode(),
        TEXT.replace("\n", "\n\ufeff").encode() + b"\x1a",
    ],
)
async def test_a_file_reads_the_same_however_it_was_saved(data):
    with closing(await load(*(data[i : i + 7] for i in range(0, len(data), 7)))) as lines:
        assert lines.problems == []
        assert [json.loads(lines.read(i)) for i in range(len(lines.entries))] == LINES


@pytest.mark.parametrize(
    ("bad", "words"),
    [
        (b'{"custom_id": "a",', "not JSON"),
        (b"[" * 5000, "not JSON"),
        (b"[1, 2]", "one whole request"),
        (b'{"custom_id": "caf\xe9"}', "Save it as UTF-8"),
        (b'{"body": {}}', "custom_id is missing"),
        (b'{"custom_id": "", "body": {}}', "1 to 512"),
        (b'{"custom_id": "n0", "body": {}}', "'n0' is on line 1 too"),
        (b'{"custom_id": "a", "body": "Hi"}', "body is 'Hi'"),
        (b'{"custom_id": "a", "method": "GET", "body": {}}', "method is 'GET'"),
        (b'{"custom_id": "a", "url": "/v1/embeddings", "body": {}}', f"the batch's, {CHAT}"),
        (b'{"custom_id": "a", "body": {"a": [%b[]]}}' % (b"[]," * 200_000), "max_body_containers"),
    ],
    ids=lambda value: value[:30],
)
async def test_a_bad_line_is_reported_by_the_number_that_an_editor_shows(bad, words):
    with closing(await load(write_jsonl(make_sayings(2)), b"\r\n", bad)) as lines:
        (problem,) = lines.problems
    assert (problem.line, words in problem.message) == (4, True), problem


async def test_a_file_with_no_lines_or_too_many_or_that_is_not_text_is_refused():
    data = write_jsonl(make_sayings(500))
    for pieces, code in ([b"\xef\xbb\xbf\n"], "empty_file"), ([data], "too_many_requests"):
        with closing(await load(*pieces, most_lines=499)) as lines:
            assert [problem.code for problem in lines.problems] == [code]
    for data in gzip.compress(data), b"x\n" * 1000:  # noqa: B020
        with closing(await load(data)) as lines:
            assert 0 < len(lines.problems) <= 100


async def test_memory_does_not_grow_with_the_lines_text():
    rng = random.Random(0)
    pieces = [
        write_jsonl([make_line(str(i), {"messages": rng.randbytes(50_000).hex()})])
        for i in range(100)
    ]
    tracemalloc.start()
    with closing(await load(*pieces)):
        _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < sum(map(len, pieces)) / 8


def ask_about(content, question):
    return {"messages": [{"content": [content, {"text": question}], "role": "user"}]}


@pytest.mark.parametrize(
    "make_body",
    [
        lambda text, question: {"messages": [{"role": "user", "content": text + question}]},
        lambda text, question: {"input": question, "instructions": text},
        lambda text, question: {"prompt": [*text.encode(), *question.encode()]},
        lambda text, question: ask_about({"image_url": {"url": text[-20:]}}, question),
        lambda text, question: ask_about({"file_id": text[-20:]}, question),
    ],
)
async def test_lines_that_share_a_prefix_run_together_at_every_depth(make_body):
    rng = random.Random(1)
    rules = [rng.randbytes(400).hex() for _ in range(3)]
    texts = {(r, d): rules[r] + rng.randbytes(500).hex() for r in range(3) for d in range(5)}
    asked = [(key, f"Question {number}?") for number in range(4) for key in texts]
    bodies = [make_body(texts[key], question) for key, question in asked]
    data = write_jsonl(make_line(str(i), body) for i, body in enumerate(bodies))
    with closing(await load(data)) as lines:
        keys = [asked[index][0] for index in lines.order]
    assert sorted(lines.order) == list(range(60))
    assert len(list(groupby(keys))) == 15
    if rules[0] in json.dumps(bodies[0]):
        assert len(list(groupby(rule for rule, _ in keys))) == 3
