"""A background response outlives its client, its replica and its ingress."""

import json
from itertools import islice

import jsonschema
import openai
import pytest
from openai.types.responses import Response

from beamsplit.errors import ReplicaLost, Unavailable
from tests.inprocess import serving
from tests.scripted import scripted_model
from tests.servers import eventually
from tests.support.batches import GatedBackend

COUNT = {"model": "text", "input": "Count.", "max_output_tokens": 60}
CALL = (
    "<think>\nHm.\n</think>\n\nOne moment.\n"
    '<tool_call>\n{"name": "look", "arguments": {"at": "é"}}\n</tool_call>'
)
TOOL = {"type": "function", "name": "look", "parameters": {"type": "object"}}


def wait_for(client, response_id, *statuses):
    def poll():
        return (response := client.responses.retrieve(response_id)).status in statuses and response

    return eventually(poll, pause_s=0.02)


def read_text(events):
    return "".join(event.delta for event in events if event.type == "response.output_text.delta")


def test_a_response_is_polled_to_its_end_and_then_continued(server):
    client, server.backend.allowed = server.client, 0
    server.metrics.clear()
    queued = client.responses.create(model="text", input="SAY(Paris)END", background=True)
    Response.model_validate(queued.to_dict())
    assert (queued.status, queued.background, queued.output) == ("queued", True, [])
    assert client.responses.retrieve(queued.id) == queued
    server.backend.allowed = 1
    wait_for(client, queued.id, "in_progress")
    server.backend.allowed = float("inf")
    done = wait_for(client, queued.id, "completed")
    assert (done.output_text, done.created_at, done.background) == (
        "Paris",
        queued.created_at,
        True,
    )
    assert eventually(lambda: server.metrics["beamsplit_requests"]) == [
        (1, {"model": "text", "status": "200"})
    ]
    assert client.responses.cancel(done.id) == done
    follow_up = client.responses.create(
        input="SAY(Rome)END", previous_response_id=done.id, background=True
    )
    assert wait_for(client, follow_up.id, "completed").usage.input_tokens > done.usage.input_tokens
    client.responses.delete(done.id)
    for options in ({}, {"stream": True}):
        with pytest.raises(openai.NotFoundError):
            client.responses.retrieve(done.id, **options)


@pytest.mark.parametrize(
    "fields", [{"model": "nobody"}, {"max_output_tokens": 10**7}, {"input": []}]
)
def test_a_bad_request_is_refused_at_once_as_a_live_one_is(server, fields):
    live = server.send("/v1/responses", COUNT | fields)
    answer = server.send("/v1/responses", COUNT | fields | {"background": True})
    assert (answer.status, answer.json) == (live.status, live.json)
    assert 400 <= answer.status < 500


def test_a_stream_outlives_its_client_and_its_replicas(server, monkeypatch):
    monkeypatch.setattr(Unavailable, "retry_after_s", 0.01)
    responses = server.client.responses
    undisturbed, server.backend.allowed = responses.create(**COUNT).output_text, 20
    with responses.create(**COUNT, background=True, stream=True) as stream:
        events = list(islice(stream, 12))
    # These are more than a live request's failovers.
    server.backend.faults += [ReplicaLost("Gone.")] * 4
    eventually(lambda: not server.backend.faults)
    server.backend.allowed, response_id = float("inf"), events[0].response.id
    events += responses.retrieve(response_id, stream=True, starting_after=11)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.type for event in events[:3]] == [
        f"response.{s}" for s in ("created", "queued", "in_progress")
    ]
    assert read_text(events) == undisturbed == events[-1].response.output_text
    assert list(responses.retrieve(response_id, stream=True)) == events
    with responses.stream(response_id=response_id, starting_after=11) as helper:
        assert read_text(helper) == read_text(events[12:])


def test_cancelling_stops_the_model_and_keeps_the_text_so_far(server):
    responses, server.backend.allowed = server.client.responses, 10
    stream = responses.create(**COUNT, background=True, stream=True, store=False)
    events = list(islice(stream, 8))
    cancelled = responses.cancel(events[0].response.id)
    events += stream
    assert (cancelled.status, server.backend.open) == ("cancelled", 0)
    assert cancelled.output_text == read_text(events) != ""
    assert events[-1].response == cancelled == responses.cancel(cancelled.id)
    assert responses.delete(cancelled.id) is None


def test_an_unfinished_response_fits_the_servers_own_openapi_document(server):
    components = server.send("/openapi.json").json["components"]
    schema = {"$ref": "#/components/schemas/ResponseObject", "components": components}
    responses, server.backend.allowed = server.client.responses, 1
    queued = responses.create(**COUNT, background=True)
    running = wait_for(server.client, queued.id, "in_progress")
    for response in (queued, running, responses.cancel(queued.id)):
        jsonschema.validate(response.to_dict(), schema)


def test_only_a_background_response_can_be_cancelled_or_streamed_again(server):
    server.backend.allowed = float("inf")
    live = server.client.responses.create(**COUNT)
    with pytest.raises(openai.BadRequestError, match="background"):
        server.client.responses.cancel(live.id)
    with pytest.raises(openai.BadRequestError, match="background"):
        server.client.responses.retrieve(live.id, stream=True)
    with pytest.raises(openai.NotFoundError):
        server.client.responses.cancel("resp_none")


def test_a_failure_is_in_the_response_and_in_its_events(server):
    made = server.client.responses.create(model="text", input="CRASH", background=True)
    failed = wait_for(server.client, made.id, "failed")
    events = server.send(f"/v1/responses/{made.id}?stream=true").events
    assert [(e["sequence_number"], e["type"]) for e in events[2:]] == [
        (2, "error"),
        (3, "response.failed"),
    ]
    assert (failed.error.code, "only the log" in json.dumps(events)) == ("server_error", False)


@pytest.mark.parametrize("cut", [0, 14, 60])
def test_another_ingress_goes_on_with_the_same_events(start_ingress, cut):
    """The first dies before the reply, in its text, or in a call's arguments."""
    ask = {"input": f"SAY({CALL})END", "tools": [TOOL], "background": True, "stream": True}

    def strip(events):
        text = json.dumps([e.to_dict() for e in events if "response" not in e.to_dict()])
        return text.replace(events[0].response.id.removeprefix("resp_"), "")

    with start_ingress() as second:
        undisturbed = list(second.client.responses.create(**ask))
        with start_ingress() as first:
            first.backend.allowed = cut
            with first.client.responses.create(**ask) as stream:
                response_id = next(stream).response.id
            follower = second.client.responses.retrieve(response_id, stream=True)
            events = list(islice(follower, max(2, cut // 2)))
        events += follower
        resumed = second.backend.generations[-1].progress.token_ids
        stored = second.client.responses.retrieve(response_id)
    assert cut // 4 <= len(resumed) <= cut
    assert strip(events) == strip(undisturbed)
    assert [item.type for item in stored.output] == ["reasoning", "message", "function_call"]
    assert stored == events[-1].response
    assert stored.usage == undisturbed[-1].response.usage


def test_a_reply_that_no_ingress_runs_can_be_cancelled(start_ingress):
    with start_ingress() as first:
        first.backend.allowed = 5
        made = first.client.responses.create(**COUNT, background=True)
    with start_ingress() as second:
        second.backend.allowed = 0
        assert second.client.responses.cancel(made.id).status == "cancelled"


def test_a_route_falls_back_and_the_reply_names_the_model_that_answered(text_model):
    route = {"name": "front", "targets": [{"model": "text"}], "fallbacks": ["spare"]}
    args = {"models": [text_model, text_model | {"name": "spare"}], "routes": [route]}
    with serving(args, GatedBackend) as server:
        server.backend.faults.append(Unavailable("Down."))
        ask = {"model": "front", "input": "SAY(Paris)END", "background": True, "stream": True}
        events = list(server.client.responses.create(**ask))
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (read_text(events), events[-1].response.model) == ("Paris", "spare")


def test_a_reply_fails_rather_than_go_on_with_another_checkpoint(start_ingress):
    with start_ingress() as first:
        first.backend.allowed = 5
        made = first.client.responses.create(**COUNT, background=True)
        wait_for(first.client, made.id, "in_progress")
    with start_ingress(models=[scripted_model("text")]) as second:
        assert "cannot go on" in wait_for(second.client, made.id, "failed").error.message
        events = second.send(f"/v1/responses/{made.id}?stream=true").events
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
