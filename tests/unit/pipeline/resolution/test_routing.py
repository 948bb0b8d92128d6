"""Routes: weights, conversations that stay put, and fallbacks."""

from collections import Counter
from contextlib import ExitStack
from functools import partial

import pytest

from beamsplit.admission.states import ModelState
from beamsplit.admission.usage import Caller
from beamsplit.conversation import Conversation, Message
from beamsplit.errors import ConfigError, Overloaded, ReplicaLost, Unavailable
from beamsplit.pipeline.request import Request
from beamsplit.pipeline.resolution import routes as routing
from beamsplit.pipeline.resolution.names import Names
from beamsplit.pipeline.resolution.routes import order_models
from beamsplit.settings import parse_settings
from tests.cluster.clients import CHAT, request
from tests.inprocess import serving
from tests.pictures import image_part, scene
from tests.scripted import say, scripted_model
from tests.servers import Answer, eventually
from tests.support.pdfs import file_part, pdf, scanned
from tests.support.tiny_retrieval import on_transformers, tiny_embedder, tiny_reranker
from tests.teams import SLOTS, SteeredBackend, early_keep_alives, small_queues
from tests.tiny import tiny_checkpoint

PROTOCOLS = {
    CHAT: {"messages": say("Hi")},
    "/v1/completions": {"prompt": "SAY(Hi)END"},
    "/v1/responses": {"input": "SAY(Hi)END"},
    "/v1/messages": {"messages": say("Hi"), "max_tokens": 9},
}


def route(name, *fallbacks, **weights):
    targets = [{"model": model, "weight": weight} for model, weight in weights.items()]
    return {"name": name, "targets": targets, "fallbacks": list(fallbacks)}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("routing")
    embedder, reranker = tiny_embedder(folder / "e"), tiny_reranker(folder / "r")
    args = {
        "models": [
            scripted_model("old", engine_args={"max_model_len": 512}),
            scripted_model("new", aliases=["latest"]),
            scripted_model("eyes", source=str(tiny_checkpoint("qwen2-vl"))),
            scripted_model(
                "squint",
                source=str(tiny_checkpoint("qwen2-vl")),
                media={"max_images": 2},
                engine_args={"max_model_len": 512},
            ),
            *(on_transformers(name, embedder) for name in ("e1", "e2")),
            *(on_transformers(name, reranker) for name in ("r1", "r2")),
        ],
        "routes": [
            route("canary", old=1, latest=1),
            route("safe", "new", "eyes", old=1),
            route("narrow", "squint", new=1),
            route("vision", "squint", eyes=1),
            route("embed", "e2", e1=1),
            route("rank", "r2", r1=1),
        ],
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(routing, "FRESH_S", 0.001)
        with serving(args, SteeredBackend, hang_ups=True, queue_of=small_queues([])) as endpoint:
            eventually(lambda: {s["state"] for s in endpoint.states().values()} == {"ready"})
            yield endpoint


@pytest.fixture(autouse=True)
def afresh(server):
    server.backend.reset()


def models_named(answer):
    """Every model that a reply names, whole or streamed, in any protocol."""
    parts = [part for part in answer.events if part != "[DONE]"] or [answer.json]
    heads = (part.get("response") or part.get("message") or part for part in parts)
    return {head["model"] for head in heads if "model" in head}


def targets(count, **weights):
    args = {"models": list(map(scripted_model, weights)), "routes": [route("r", **weights)]}
    settings = parse_settings(args)
    chats = (Conversation((Message("user", (f"Question {n}",)),)) for n in range(count))
    order = partial(order_models, settings.routes[0], Names(settings), Caller())
    return [order(Request(chat))[0] for chat in chats]


def test_conversations_spread_by_weight_and_a_wider_canary_takes_none_back():
    before, after = targets(4000, a=90, b=10, off=0), targets(4000, a=70, b=30, off=0)
    assert Counter(before) == pytest.approx({"a": 3600, "b": 400}, abs=60)
    assert Counter(after) == pytest.approx({"a": 2800, "b": 1200}, abs=90)
    assert ("b", "a") not in set(zip(before, after, strict=True))


@pytest.mark.parametrize(
    ("routes", "words"),
    [
        ([route("r", nwe=1)], "route 'r': 'nwe' is not a model"),
        ([route("r", "new", new=1)], "lists 'new' twice"),
        ([route("r", new=0)], "every target's weight is 0"),
        ([route("r", new=-1)], r"routes\[0\].targets\[0\].weight"),
        ([route("new", new=1)], "route name 'new' is used twice"),
        ([route("r", new=1), route("s", r=1)], "'r' is not a model"),
    ],
)
def test_a_bad_route_is_refused(routes, words):
    with pytest.raises(ConfigError, match=words):
        parse_settings({"models": [scripted_model("new")], "routes": routes})


def test_a_route_is_listed_with_what_it_takes(server):
    cards = {card.id: card for card in server.client.models.list()}
    assert (cards["canary"].targets, cards["embed"].task) == ({"old": 1, "new": 1}, "embed")
    card = server.client.models.retrieve("safe")
    assert (card.max_model_len, card.fallbacks) == (512, ["new", "eyes"])
    assert "image" in card.input_modalities


def test_a_conversation_stays_with_its_target(server):
    chosen = set()
    for number in range(12):
        messages, models = [{"role": "user", "content": f"Question {number}"}], set()
        for turn in range(3):
            system = {"role": "system", "content": f"It is {turn} o'clock."}
            reply = server.chat(model="canary", messages=[system, *messages], max_tokens=1).json
            messages += [reply["choices"][0]["message"], {"role": "user", "content": "And?"}]
            models.add(reply["model"])
        context = server.send("/tokenize", {"model": "canary", "messages": messages}).json
        assert models == {"old" if context["max_model_len"] == 512 else "new"}
        chosen |= models
    assert chosen == {"old", "new"}


def test_a_session_header_spreads_chats_that_open_alike(server):
    def model(session):
        return server.send(CHAT, request("canary"), {"x-session-id": session}).json["model"]

    assert {model(str(number)) for number in range(12)} == {"old", "new"}


@pytest.mark.parametrize("first", ["old", "new"])
def test_a_stored_response_is_continued_by_the_model_that_made_it(server, first):
    create = server.client.responses.create
    previous = create(model=first, input="SAY(Hi)END")
    assert create(model="canary", input="And?", previous_response_id=previous.id).model == first


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", PROTOCOLS)
def test_the_reply_names_the_model_that_answered(server, path, stream):
    body = PROTOCOLS[path] | {"model": "safe", "stream": stream}
    assert models_named(server.send(path, body)) == {"old"}
    for fault in (Overloaded("Full."), Unavailable("Down."), ReplicaLost("Lost.")):
        server.backend.faults["old"] = fault
        assert models_named(server.send(path, body)) == {"new"}
    tags = {"model": "new", "route": "safe", "role": "fallback"}
    assert server.metrics["beamsplit_route_requests"][-1] == (1, tags)


def opened(server, path):
    server.backend.held.add("old")
    with early_keep_alives(server):
        response = server.open(path, PROTOCOLS[path] | {"model": "safe", "stream": True})
    assert (response.status, response.readline()) == (200, b": keep-alive\n")
    return response


@pytest.mark.parametrize("path", PROTOCOLS)
def test_an_open_stream_moves_on_when_its_model_goes_down(server, path):
    with opened(server, path) as response:
        server.backend.reported["old"] = ModelState("starting")
        assert models_named(Answer(200, {}, response.read().decode())) == {"new"}


@pytest.mark.parametrize("path", PROTOCOLS)
def test_when_no_model_can_answer_the_targets_error_is_given(server, path):
    server.backend.faults |= {
        name: Unavailable(f"{name} is down.") for name in ("old", "new", "eyes")
    }
    refusal = server.send(path, PROTOCOLS[path] | {"model": "safe", "stream": True})
    assert (refusal.status, refusal.error["message"]) == (503, "old is down.")
    with opened(server, path) as response:
        server.backend.held.clear()
        events = Answer(200, {}, response.read().decode()).events
    assert [e["error"]["message"] for e in events if "error" in e] == ["old is down."]


@pytest.mark.parametrize(
    ("state", "asked"), [("failed", "new"), ("starting", "new"), ("asleep", "old")]
)
def test_a_target_that_is_down_is_passed_over_but_one_that_sleeps_is_woken(server, state, asked):
    server.backend.reported["old"] = ModelState(state)
    assert server.chat(**request("safe")).json["model"] == asked
    assert server.backend.asked == [asked]


def test_a_full_target_spills_over_only_on_a_route_with_fallbacks(server):
    own, asked = server.chat(**request("canary")).json["model"], server.backend.asked

    def start(streams, model):
        with early_keep_alives(server):
            streams.enter_context(server.open(CHAT, request(model, stream=True)))

    def fill(streams, name, count):
        asked.clear()
        for started in range(1, count + 1):
            start(streams, name)
            eventually(lambda started=started: len(asked) == started)

    server.backend.held |= {"old", "new"}
    with ExitStack() as streams:
        fill(streams, "safe", 2 * SLOTS)
        assert asked == ["old"] * SLOTS + ["new"] * SLOTS
    eventually(
        lambda: server.backend.held.clear() or server.chat(**request("safe")).json["model"] == "old"
    )
    server.backend.held.add(own)
    with ExitStack() as streams:
        fill(streams, own, SLOTS)
        start(streams, "canary")
        assert asked == [own] * SLOTS


@pytest.mark.parametrize(
    ("path", "param", "spelt"),
    [
        ("/detokenize", "tokens", lambda n: {"tokens": [n]}),
        ("/v1/completions", "prompt[0]", lambda n: {"prompt": [[n]], "max_tokens": 1}),
        (CHAT, "logit_bias", lambda n: request("safe", logit_bias={n: 5})),
        (CHAT, "stop_token_ids", lambda n: request("safe", stop_token_ids=[n], stream=True)),
    ],
)
def test_token_ids_need_models_that_read_them_alike(server, path, param, spelt):
    own = server.backend.checkpoint("eyes").placeholder_id("image")
    refusal = server.send(path, spelt(own) | {"model": "safe"})
    assert (refusal.status, refusal.error["param"], server.backend.asked) == (400, param, [])
    assert f"id {own:,}" in refusal.error["message"]
    assert refusal.error["message"].endswith("by name: old, new, eyes.")
    assert server.send(path, spelt(300) | {"model": "safe"}).status == 200


def test_a_scanned_pdf_goes_to_the_vision_fallback(server):
    scan, typed = [file_part(pdf(scanned("OWL")))], [file_part(pdf("Sales rose."))]
    assert server.chat(**request("safe", scan)).json.get("model") == "eyes"
    assert server.chat(**request("safe", typed)).json["model"] == "old"
    assert "is a scan" in server.chat(**request("canary", scan)).error["message"]


@pytest.mark.parametrize(
    ("path", "count"), [("/tokenize", "count"), ("/v1/messages/count_tokens", "input_tokens")]
)
def test_tokens_are_counted_by_the_model_that_would_answer(server, path, count):
    scan = file_part(pdf(scanned("OWL")))
    if path != "/tokenize":
        data = scan["file"]["file_data"].partition(",")[2]
        source = {"type": "base64", "media_type": "application/pdf", "data": data}
        scan = {"type": "document", "source": source}
    messages = [{"role": "user", "content": [scan]}]
    routed, own = (server.send(path, {"model": m, "messages": messages}) for m in ("safe", "eyes"))
    assert (routed.status, routed.json.get(count)) == (200, own.json[count])


def test_an_overflow_is_not_hidden_by_a_model_that_takes_no_images(server):
    long = [image_part(scene(0, (56, 56))), {"type": "text", "text": "word " * 600}]
    assert server.chat(**request("narrow", long)).error["code"] == "context_length_exceeded"


def test_a_fallback_that_cannot_take_a_field_leaves_the_request_to_its_target(server):
    body = request("vision", [image_part(scene(0, (56, 56)))], image_history=True)
    assert server.chat(**body | {"model": "squint"}).error["param"] == "image_history"
    server.backend.reported["eyes"] = ModelState("starting")
    assert server.chat(**body).json.get("model") == "eyes"


def test_a_request_goes_to_a_model_that_can_take_it(server):
    picture = [image_part(scene(0, (56, 56)))]
    assert server.chat(**request("safe", picture)).json["model"] == "eyes"
    assert server.chat(**request("safe", "word " * 600)).json["model"] == "new"
    assert "takes no images" in server.chat(**request("canary", picture)).error["message"]
    assert server.chat(**request("embed")).error["code"] == "wrong_task"
    server.backend.asked.clear()
    assert server.chat(**request("safe", stop_token_ids=[10**7])).status == 400
    assert server.backend.asked == []


@pytest.mark.parametrize(
    ("path", "body", "models"),
    [
        ("/v1/embeddings", {"model": "embed", "input": "a"}, ("e1", "e2")),
        ("/v1/rerank", {"model": "rank", "query": "a", "documents": ["b"]}, ("r1", "r2")),
    ],
)
def test_embeddings_and_rerank_fall_back_too(server, path, body, models):
    assert server.send(path, body).json["model"] == models[0]
    server.backend.faults[models[0]] = Unavailable("Down.")
    assert server.send(path, body).json["model"] == models[1]
