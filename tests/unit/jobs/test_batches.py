"""OpenAI's and Anthropic's SDKs run batches, and every line gets one result."""

import asyncio
import json
from collections import Counter

import anthropic
import openai
import pytest
from anthropic.types.messages import MessageBatch, MessageBatchIndividualResponse
from openai.types import Batch

from beamsplit.api.batches import anthropic as message_batches
from beamsplit.api.batches import common
from beamsplit.api.batches import openai as batches
from beamsplit.errors import Overloaded, ReplicaLost, Unavailable
from tests.inprocess import serving
from tests.pictures import image_part, scene
from tests.scripted import say
from tests.servers import KEY, eventually
from tests.support.batches import (
    GatedBackend,
    get_text,
    make_line,
    make_sayings,
    read_results,
    run_batch,
    start_batch,
    wait_for_batch,
    write_jsonl,
)
from tests.teams import SteeredBackend, shared_thread


def test_a_batch_gives_each_line_its_reply_or_its_error_in_the_files_order(server):
    photo = [{"role": "user", "content": [image_part(scene(0, (56, 56)))]}]
    lines = [
        *make_sayings(40, stream=True),
        make_line("hot", {"messages": say("a"), "temperature": -1}),
        make_line("photo", {"messages": photo, "max_tokens": 1}),
        make_line("unknown", {"model": "nobody", "messages": say("a")}),
        make_line("crash", {"messages": say("CRASH")}),
    ]
    server.metrics.clear()
    ended, output, errors = run_batch(server.client, lines, metadata={"night": "1"})
    Batch.model_validate(server.send(f"/v1/batches/{ended.id}").json)
    assert (ended.status, ended.metadata) == ("completed", {"night": "1"})
    assert ended.created_at <= ended.in_progress_at <= ended.finalizing_at <= ended.completed_at
    assert ended.request_counts.to_dict() == {"total": 44, "completed": 41, "failed": 3}
    assert [(r["custom_id"], get_text(r)) for r in output[:40]] == [
        (f"n{i}",) * 2 for i in range(40)
    ]
    assert output[40]["response"]["body"]["model"] == "vision"
    told = [(e["line"], e["response"]["status_code"], e["response"]["body"]) for e in errors]
    assert told[0] == (41, 400, server.chat(**lines[40]["body"]).json)
    assert [status for _, status, _ in told] == [400, 404, 500]
    assert "only the log" not in str(told)
    usages = [result["response"]["body"]["usage"] for result in output]
    assert ended.usage.input_tokens == sum(usage["prompt_tokens"] for usage in usages)
    assert ended.usage.output_tokens == sum(usage["completion_tokens"] for usage in usages)
    assert {generation.tier for generation in server.backend.generations} == {"flex"}
    eventually(lambda: server.metrics["beamsplit_batches"])
    counted = Counter()
    for value, tags in server.metrics["beamsplit_batch_lines"]:
        counted[tags["outcome"]] += value
    assert counted == {"accepted": 44, "succeeded": 41, "errored": 3}


@pytest.mark.parametrize(
    ("endpoint", "body", "field"),
    [
        ("/v1/responses", {"input": "SAY(Hi)END", "store": False}, "usage"),
        ("/v1/completions", {"prompt": "SAY(Hi)END"}, "choices"),
        ("/v1/embeddings", {"input": ["a", "b"]}, "data"),
    ],
)
def test_a_line_gets_what_its_endpoint_would_answer(server, endpoint, body, field):
    ended, (result,), _ = run_batch(server.client, [make_line("a", body, endpoint)], endpoint)
    live = server.send(endpoint, body).json
    assert result["response"]["body"].keys() >= live.keys()
    assert result["response"]["body"][field] == live[field]
    assert ended.usage.total_tokens == live["usage"]["total_tokens"]


def test_a_lines_response_is_stored_only_if_it_says_so(server):
    path, choices = "/v1/responses", [{}, {"store": None}, {"store": True}]
    lines = [make_line(str(own), {"input": "SAY(Hi)END", **own}, path) for own in choices]
    _, output, _ = run_batch(server.client, lines, path)
    assert [result["response"]["body"]["store"] for result in output] == [False, False, True]


def test_a_file_with_bad_lines_fails_with_their_numbers_and_runs_nothing(server):
    ended, output, _ = run_batch(server.client, write_jsonl(make_sayings(2)) * 2 + b"oops")
    assert (ended.status, output, server.backend.generations) == ("failed", [], [])
    problems = [(problem.line, problem.code) for problem in ended.errors.data]
    assert problems == [
        (3, "duplicate_custom_id"),
        (4, "duplicate_custom_id"),
        (5, "invalid_json_line"),
    ]


def test_a_bad_request_for_a_batch_names_its_field(server, monkeypatch):
    file = server.client.files.create(file=("a.jsonl", b"{}" * 10), purpose="batch")
    good = {"input_file_id": file.id, "endpoint": "/v1/embeddings", "completion_window": "24h"}
    monkeypatch.setattr(batches, "MOST_BYTES", 19)
    for field, value, status in [
        ("input_file_id", file.id, 413),
        ("input_file_id", "file-abc", 404),
        ("endpoint", "/v1/moderations", 400),
        ("completion_window", "1h", 400),
        ("metadata", {"a": "b" * 513}, 400),
    ]:
        answer = server.send("/v1/batches", good | {field: value})
        assert (answer.status, answer.error["param"].partition(".")[0]) == (status, field)


@pytest.mark.parametrize("ending", ["cancelled", "expired"])
def test_a_batch_that_is_stopped_keeps_what_it_finished(server, monkeypatch, ending):
    client, server.backend.allowed = server.client, 30
    if ending == "expired":
        monkeypatch.setattr(common, "WINDOW_S", 1)
    batch = start_batch(client, make_sayings(100, max_tokens=1))
    client.files.delete(batch.input_file_id)
    if ending == "cancelled":
        wait_for_batch(client, batch, lambda batch: batch.request_counts.completed == 30)
        assert server.send("/console/data").json["batches"][0]["succeeded"] == 30
        assert client.batches.cancel(batch.id).status == "cancelling"
    ended = wait_for_batch(client, batch)
    output, errors = (read_results(client, i) for i in (ended.output_file_id, ended.error_file_id))
    assert (ended.status, len(output)) == (ending, 30 - server.backend.allowed)
    assert {error["error"]["code"] for error in errors} == {f"batch_{ending}"}
    assert sorted(result["line"] for result in output + errors) == list(range(1, 101))
    assert (server.backend.open, client.batches.cancel(batch.id).status) == (0, ending)


def test_a_teams_batches_together_keep_two_lines_open_for_each_slot(server):
    server.backend.allowed, counted = 0, len(server.metrics["beamsplit_requests"])
    started = [start_batch(server.client, make_sayings(100)) for _ in range(2)]
    eventually(lambda: server.backend.open >= 12)
    window = server.app.state.jobs.windows.get("", "auto")
    eventually(lambda: window.open == 24)
    for batch in started:
        server.client.batches.cancel(batch.id)
    assert [wait_for_batch(server.client, batch).status for batch in started] == ["cancelled"] * 2
    assert window.open == 0
    assert "429" not in str(server.metrics["beamsplit_requests"][counted:])


def test_a_line_waits_out_an_outage_but_one_that_keeps_killing_replicas_fails(server, monkeypatch):
    for kind in (Overloaded, Unavailable):
        monkeypatch.setattr(kind, "retry_after_s", 0.01)
    server.backend.faults += [
        Unavailable("Down."),
        Overloaded("Full."),
        *[ReplicaLost("Gone.")] * 4,
    ]
    _, output, errors = run_batch(server.client, make_sayings(1))
    assert (len(output), errors, server.backend.faults) == (1, [], [])
    server.backend.faults += [Overloaded("Full.", code="overloaded")] * 15
    assert len(run_batch(server.client, make_sayings(1))[1]) == 1
    server.backend.faults += [Overloaded("The model is out of memory.")] * 11
    _, _, (error,) = run_batch(server.client, make_sayings(1))
    assert error["response"]["status_code"] == 429
    _, _, (error,) = run_batch(server.client, [make_line("a", {"messages": say("POISON")})])
    assert error["response"]["status_code"] >= 400


def test_a_batch_cannot_fill_the_store_without_end(text_model):
    limits = {"max_bytes": 20_000, "max_files_bytes": 60_000}
    with serving({"models": [text_model], "store": limits}) as server:
        ended, output, errors = run_batch(server.client, make_sayings(200))
        again = {"input_file_id": ended.input_file_id, "endpoint": ended.endpoint}
        assert server.send("/v1/batches", again).error["code"] == "store_full"
    assert (20 < len(output) < 80, len(output + errors)) == (True, 200)
    assert {error["response"]["body"]["error"]["code"] for error in errors} == {"store_full"}


def test_an_ingress_that_leaves_hands_its_batch_over_at_once(start_ingress):
    with start_ingress() as leaving, start_ingress() as other:
        leaving.backend.allowed = 0
        batch = start_batch(leaving.client, make_sayings(20))
        eventually(lambda: leaving.backend.open)
        asyncio.run_coroutine_threadsafe(leaving.app.state.jobs.hand_back(), leaving.loop)
        assert wait_for_batch(other.client, batch).request_counts.completed == 20
        assert leaving.backend.open == 0


def test_a_model_that_is_down_holds_up_no_other_models_lines(text_model):
    with serving({"models": [text_model, text_model | {"name": "down"}]}, SteeredBackend) as server:
        server.backend.held.add("down")
        lines = [
            *make_sayings(40, model="down"),
            make_line("up", {"model": "text", "messages": say("a")}),
        ]
        batch = start_batch(server.client, lines)
        wait_for_batch(server.client, batch, lambda batch: batch.request_counts.completed == 1)
        server.backend.held.clear()
        assert wait_for_batch(server.client, batch).request_counts.completed == 41


def test_batches_are_listed_newest_first_in_pages(server):
    ids = [run_batch(server.client, make_sayings(1))[0].id for _ in range(3)]
    assert [batch.id for batch in server.client.batches.list(limit=2)][:3] == ids[::-1]
    with pytest.raises(openai.NotFoundError):
        server.client.batches.retrieve("batch_none")


def test_each_line_has_one_result_though_every_ingress_is_killed(start_ingress):
    """The first dies beside a second, the second dies alone, and a third starts on their store."""

    def has_done(count):
        return lambda batch: batch.request_counts.completed == count

    with start_ingress() as second:
        second.backend.allowed = 50
        with start_ingress() as first:
            first.backend.allowed = 40
            batch = start_batch(first.client, make_sayings(200, max_tokens=1))
            wait_for_batch(second.client, batch, has_done(40))
        wait_for_batch(second.client, batch, has_done(90))
    with start_ingress() as third:
        ended = wait_for_batch(third.client, batch)
        output = read_results(third.client, ended.output_file_id)
        assert len(third.backend.generations) == 110
    assert [result["custom_id"] for result in output] == [f"n{i}" for i in range(200)]
    assert ended.request_counts.to_dict() == {"total": 200, "completed": 200, "failed": 0}


def test_an_ingress_that_wakes_from_a_freeze_adds_no_result(start_ingress, lapse_leases):
    def freeze():
        lapse_leases()
        eventually(lambda: other.backend.open)

    with start_ingress() as frozen, start_ingress() as other:
        frozen.backend.allowed, other.backend.allowed = 0, 0
        batch = start_batch(frozen.client, make_sayings(50, max_tokens=1))
        eventually(lambda: frozen.backend.open)
        frozen.loop.call_soon_threadsafe(freeze)
        eventually(lambda: other.backend.open)
        frozen.backend.allowed = float("inf")
        eventually(lambda: not frozen.app.state.jobs.running)
        assert other.client.batches.retrieve(batch.id).request_counts.completed == 0
        other.backend.allowed = float("inf")
        output = read_results(other.client, wait_for_batch(other.client, batch).output_file_id)
    assert [result["line"] for result in output] == list(range(1, 51))


def make_request(custom_id, text, **params):
    fields = {"model": "text", "max_tokens": 9, "messages": say(text), **params}
    return {"custom_id": custom_id, "params": fields}


def wait_for_messages(server, batch_id):
    def poll():
        batch = server.send(f"/v1/messages/batches/{batch_id}").json
        return batch["processing_status"] == "ended" and MessageBatch.model_validate(batch)

    ended = eventually(poll, pause_s=0.03)
    results = server.claude.messages.batches.results(batch_id)
    checked = [MessageBatchIndividualResponse.model_validate(each.to_dict()) for each in results]
    return ended, {each.custom_id: each.result for each in checked}


def test_anthropics_sdk_runs_lists_and_deletes_a_batch(server):
    api = server.claude.messages.batches
    created = api.create(requests=[make_request("a", "Hi"), make_request("b", "x", max_tokens=-1)])
    assert (created.request_counts.processing, created.results_url) == (2, None)
    ended, results = wait_for_messages(server, created.id)
    assert (ended.request_counts.succeeded, ended.request_counts.errored) == (1, 1)
    assert results["a"].message.content[0].text == "Hi"
    assert "max_tokens" in results["b"].error.error.message
    later = [api.create(requests=[make_request("a", "Hi")]).id for _ in range(2)]
    assert [batch.id for batch in api.list(limit=1)][:3] == [*later[::-1], created.id]
    assert [batch.id for batch in api.list(before_id=created.id).data] == later[::-1]
    assert created.id not in str([file.filename for file in server.client.files.list()])
    assert api.delete(created.id).type == "message_batch_deleted"
    with pytest.raises(anthropic.NotFoundError):
        api.retrieve(created.id)
    for batch_id in later:
        wait_for_messages(server, batch_id)


def test_a_cancelled_batch_of_messages_has_a_result_for_each_request(server):
    api, server.backend.allowed = server.claude.messages.batches, 3
    batch = api.create(requests=[make_request(str(i), "Hi", max_tokens=1) for i in range(30)])
    eventually(lambda: api.retrieve(batch.id).request_counts.succeeded == 3)
    with pytest.raises(anthropic.BadRequestError, match="has not ended"):
        api.delete(batch.id)
    assert api.cancel(batch.id).processing_status == "canceling"
    ended, results = wait_for_messages(server, batch.id)
    assert Counter(result.type for result in results.values()) == {"succeeded": 3, "canceled": 27}
    assert (ended.request_counts.canceled, ended.request_counts.processing) == (27, 0)


def test_a_batch_of_messages_is_held_to_a_bodys_limits_request_by_request(server):
    requests = [make_request(name, "a\ud83db", junk=[[]] * 101_000) for name in "ab"]
    requests.append(make_request("c", "Hi", junk=[[]] * 200_000))
    body = b"\xef\xbb\xbf" + json.dumps({"requests": requests}).encode().replace(
        b'"junk"', b'\r\n"junk"'
    )
    _, results = wait_for_messages(server, server.send("/v1/messages/batches", body).json["id"])
    assert [results[name].message.content[0].text for name in "ab"] == ["a\ufffdb"] * 2
    assert "max_body_containers" in results["c"].error.error.message


@pytest.mark.parametrize(
    ("requests", "words"),
    [
        ([], "length >= 1"),
        ([make_request("a", "Hi")] * 2, "requests[1].custom_id: 'a' is that of requests[0] too"),
        ([make_request(name, "Hi") for name in "abc"], "the limit of 2"),
        ([{"custom_id": "a"}], "`params` - at `$.requests[0]`"),
        ([{"custom_id": "a", "params": []}], "requests[0].params must be an object"),
    ],
)
def test_a_bad_batch_of_messages_is_refused_at_once(server, monkeypatch, requests, words):
    monkeypatch.setattr(message_batches.AnthropicFormat, "most_lines", 2)
    answer = server.send("/v1/messages/batches", {"requests": requests})
    assert (answer.status, answer.json["type"]) == (400, "error")
    assert words in answer.error["message"]


def test_a_batch_of_messages_that_is_not_utf_8_or_is_too_deep_gets_no_server_error(server):
    def send(params):
        body = b'{"requests": [{"custom_id": "a", "params": {"a": %b}}]}' % params
        return server.send("/v1/messages/batches", body)

    assert [send(b'"caf\xe9"').status, send(b"[" * 10**5 + b"]" * 10**5).status] == [400, 400]
    _, results = wait_for_messages(server, send(b"[" * 300 + b"]" * 300).json["id"])
    assert results["a"].error.error.type == "invalid_request_error"


def test_lines_wait_for_their_teams_limits_and_are_counted_as_its_own(text_model, tmp_path):
    (teams := tmp_path / "teams.yaml").write_text(
        f"teams: [{{name: night, keys: [{KEY}], max_concurrent: 2, tokens_per_minute: 100000}}]"
    )
    with serving(
        {"models": [text_model], "ingress": {"teams_file": teams}}, GatedBackend
    ) as server:
        server.backend.allowed = 0
        batch = start_batch(server.client, make_sayings(6))
        eventually(lambda: server.app.state.jobs.windows.get("night", "auto").open == 6)
        assert eventually(lambda: server.backend.open) <= 2
        server.backend.allowed = float("inf")
        assert wait_for_batch(server.client, batch).request_counts.completed == 6
        counted = [tags for _, tags in server.metrics["beamsplit_team_requests"]]
    assert counted == [{"model": "text", "team": "night", "status": "200"}] * 6


def test_a_batch_keeps_its_results_while_the_store_is_down(text_model):
    with (
        shared_thread() as shared,
        serving({"models": [text_model]}, GatedBackend, shared=shared) as server,
    ):
        server.backend.allowed = 0
        batch = start_batch(server.client, make_sayings(20))
        eventually(lambda: server.backend.open)
        shared.is_down, server.backend.allowed = True, float("inf")
        eventually(lambda: len(server.metrics["beamsplit_requests"]) == 20)
        assert server.send(f"/v1/batches/{batch.id}").status == 503
        shared.is_down = False
        assert wait_for_batch(server.client, batch).request_counts.completed == 20
        assert len(server.backend.generations) == 20
