"""A team finds no trace of another's models, responses, files, batches or usage, on any route."""

import hashlib
import re
import urllib.request
from urllib.error import HTTPError

import pytest

from beamsplit.admission.states import ModelState
from beamsplit.errors import Overloaded
from tests.inprocess import serving
from tests.pictures import image_part, scene
from tests.scripted import say, scripted_model
from tests.servers import KEY, eventually
from tests.support.batches import CHAT, make_line, run_batch
from tests.support.tiny_retrieval import on_transformers, tiny_embedder, tiny_reranker
from tests.teams import SteeredBackend, with_key
from tests.tiny import tiny_checkpoint

# Everything of the other team's has this in its name.
MARK = "zebra"
TEAMS = f"""
teams:
  - name: ours
    keys: [ours, "sha256:{hashlib.sha256(b"ours-2").hexdigest()}", both]
    models: [own-alias, own-lora]
  - name: {MARK}s
    keys: [theirs]
    models: [{MARK}-route, {MARK}-embed, {MARK}-rank, {MARK}-lora]
  - {{name: nothing, keys: [nothing], models: []}}
"""
FIELDS = {"messages": say("Hi"), "max_tokens": 4}
BODIES = {
    "/v1/chat/completions": FIELDS,
    "/v1/chat/completions/chat/completions": FIELDS,
    "/v1/completions": {"prompt": "Hi", "max_tokens": 4},
    "/v1/responses": {"input": "SAY(Hi)END"},
    "/v1/messages": FIELDS,
    "/v1/responses/input_tokens": {"input": "Hi"},
    "/v1/messages/count_tokens": {"messages": say("Hi")},
    "/tokenize": FIELDS,
    "/detokenize": {"tokens": [1]},
    "/v1/embeddings": {"input": "Hi"},
    **{
        path: {"query": "a", "documents": ["b"]} for path in ("/rerank", "/v1/rerank", "/v2/rerank")
    },
}
STORING = ("/v1/files", "/v1/batches", "/v1/messages/batches")
"""The paths whose POST names no model."""


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("i")  # An error cuts a long path short.
    (folder / "teams.yaml").write_text(TEAMS)
    (folder / "keys").write_text(f"{KEY} both joiner")
    (folder / f"{MARK}-files").symlink_to(tiny_checkpoint("qwen2-vl"))
    adapters = [{"name": "own-lora", "source": "a/b"}, {"name": f"{MARK}-lora", "source": MARK}]
    base = {"source": str(folder / f"{MARK}-files"), "aliases": [f"{MARK}-alias"]}
    args = {
        "models": [
            scripted_model(f"{MARK}-chat", **base, engine="vllm", adapters=adapters),
            scripted_model("own", aliases=["own-alias"]),
            on_transformers(f"{MARK}-embed", tiny_embedder(folder / f"{MARK}-e")),
            on_transformers(f"{MARK}-rank", tiny_reranker(folder / f"{MARK}-r")),
        ],
        "routes": [
            {"name": f"{MARK}-route", "targets": [{"model": f"{MARK}-chat"}], "fallbacks": ["own"]}
        ],
        "fallback_model": f"{MARK}-chat",
        "ingress": {"teams_file": folder / "teams.yaml", "api_keys_file": folder / "keys"},
    }
    with serving(args, SteeredBackend) as endpoint:
        # Only an engine that takes adapters may be configured with them.
        scripted = {"engine": scripted_model()["engine"]}
        models = endpoint.backend.models
        models[f"{MARK}-chat"] = models[f"{MARK}-chat"].model_copy(update=scripted)
        endpoint.folder = folder
        yield endpoint


@pytest.fixture(autouse=True)
def afresh(server):
    server.backend.reset()


def call(server, key, method, path):
    headers = {"Authorization": f"Bearer {key}"}
    try:
        reply = urllib.request.urlopen(
            urllib.request.Request(server.url + path, None, headers, method=method)
        )
    except HTTPError as refusal:
        reply = refusal
    with reply:
        return reply.status, reply.read().decode(errors="replace")


def routes_of(server):
    """From the server's own description, so that a new route is walked too."""
    paths = server.send("/openapi.json").json["paths"]
    described = {(method.upper(), path) for path in paths for method in paths[path]}
    unlisted = ("/v1/", "/docs", "/redoc", "/openapi.json", "/console", "/console/data")
    return sorted(described | {("POST", p) for p in BODIES} | {("GET", p) for p in unlisted})


def test_every_route_shows_a_team_nothing_of_another(server):
    ours, theirs = with_key(server, "ours"), with_key(server, "theirs")
    stored = theirs.send("/v1/responses", {"model": f"{MARK}-route", "input": f"SAY({MARK})END"})
    assert stored.json["model"] == f"{MARK}-chat"
    assert theirs.send("/v1/embeddings", {"input": "a"}).json["model"] == f"{MARK}-embed"
    assert theirs.chat(model=f"{MARK}-chat", messages=[{"role": MARK}]).status == 400
    body = FIELDS | {"model": f"{MARK}-chat"}
    file = theirs.client.files.create(file=(f"{MARK}.txt", MARK.encode()), purpose="user_data")
    batch, _, _ = run_batch(theirs.client, [make_line(MARK, body)], metadata={MARK: MARK})
    requests = {"requests": [{"custom_id": MARK, "params": body}]}
    messages = theirs.send("/v1/messages/batches", requests).json
    said = {"model": f"{MARK}-chat", "input": f"SAY({MARK})END"}
    later = theirs.client.responses.create(**said, background=True)
    ids = [stored.json["id"], later.id, file.id, batch.id, batch.output_file_id, messages["id"]]
    detail = f"It waits for '{MARK}-embed', with {server.folder}/{MARK}-files."
    failed = {f"{MARK}-lora": "It is broken."}
    server.backend.reported[f"{MARK}-chat"] = ModelState(
        "ready", 1, detail, None, detail, None, None, failed
    )
    hidden = [f"{MARK}-{kind}" for kind in ("chat", "alias", "lora", "route", "embed", "rank")]
    hidden.append(f"{server.folder}/{MARK}-files")
    eventually(lambda: f'"{MARK}s"' in server.send("/console/data").text, 10)
    seen, probes = [], []
    for method, path in routes_of(server):
        if method == "POST" and "{" not in path and path not in STORING:
            for model in ("auto", "own", "own-lora"):
                for stream in (False, True):
                    seen.append(
                        ours.send(path, BODIES[path] | {"model": model, "stream": stream}).text
                    )

            def post(name, path=path):
                answer = ours.send(path, BODIES[path] | {"model": name})
                return answer.status, answer.text

            probes += [(post, name) for name in hidden]
        elif "{" in path:

            def get(name, method=method, path=path):
                return call(server, "ours", method, re.sub(r"\{.*\}", name, path))

            probes += [(get, name) for name in (*hidden, *ids)]
        else:
            seen.append(call(server, "ours", method, path)[1])
    seen.append(ours.send("/v1/models/own-lora").text)
    assert ("GET", "/usage") in routes_of(server)
    for query in ("start=2020-01-01", "start=2020-01-01&format=csv", "start=2020-01-01&by=model"):
        assert MARK in theirs.send(f"/usage?{query}").text
        seen.append(ours.send(f"/usage?{query}").text)
        assert "own-lora" in seen[-1]
    assert [text for text in seen if any(mark in text for mark in (MARK, *ids))] == []

    def continued(response_id):
        answer = ours.send("/v1/responses", {"input": "Hi", "previous_response_id": response_id})
        return answer.status, answer.text

    def read_file(file_id):
        part = {"type": "file", "file": {"file_id": file_id}}
        answer = ours.chat(messages=[{"role": "user", "content": [part]}])
        return answer.status, answer.text

    def run_file(file_id):
        answer = ours.send("/v1/batches", {"input_file_id": file_id, "endpoint": CHAT})
        return answer.status, answer.text

    def batched(model):
        _, _, (error,) = run_batch(ours.client, [make_line("a", FIELDS | {"model": model})])
        return error["response"]["status_code"], str(error["response"]["body"])

    probes += [(read_file, file.id), (run_file, batch.input_file_id), (batched, hidden[0])]
    for probe, name in [*probes, (continued, stored.json["id"])]:
        unknown = name[:-4] + "0000"
        status, text = probe(name)
        assert status == 404
        assert (status, text.replace(name, unknown)) == probe(unknown)
        assert MARK not in text.replace(name, "")
    assert theirs.send(f"/v1/responses/{stored.json['id']}").status == 200
    assert theirs.client.files.content(file.id).text == MARK
    assert theirs.send(f"/v1/messages/batches/{messages['id']}").json["cancel_initiated_at"] is None
    assert batch.id in server.send("/console/data").text


def test_each_key_lists_its_own_models(server):
    def listed(key):
        return [card["id"] for card in with_key(server, key).send("/v1/models").json["data"]]

    assert listed("ours") == listed("ours-2") == listed("both") == ["own", "own-lora"]
    assert {f"{MARK}-chat", "own", f"{MARK}-route"} <= set(listed("theirs"))
    assert "own-lora" not in listed("theirs")
    assert (len(listed(KEY)), listed("nothing")) == (7, [])
    assert with_key(server, "nothing").chat(**FIELDS).status == 404
    assert with_key(server, hashlib.sha256(b"ours-2").hexdigest()).send("/status").status == 401


def test_an_adapter_stands_in_for_its_hidden_base(server):
    ours = with_key(server, "ours")
    picture = [{"role": "user", "content": [image_part(scene(0, (56, 56)))]}]
    assert ours.chat(messages=picture, max_tokens=1).json["model"] == "own-lora"
    server.backend.faults[f"{MARK}-chat"] = Overloaded("is at capacity.").about(f"{MARK}-chat")
    assert (
        ours.chat(model="own-lora", **FIELDS).error["message"] == "Model 'own-lora' is at capacity."
    )


def test_a_team_shares_its_responses_and_a_key_keeps_those_from_before_it_joined(server):
    def stored(key):
        return (
            "/v1/responses/"
            + with_key(server, key).send("/v1/responses", BODIES["/v1/responses"]).json["id"]
        )

    def readers(path):
        return {
            k
            for k in ("ours", "ours-2", "joiner", KEY)
            if with_key(server, k).send(path).status == 200
        }

    teams, earlier = stored("ours"), stored("joiner")
    assert readers(teams) == {"ours", "ours-2"}
    (server.folder / "teams.yaml").write_text(TEAMS.replace("both]", "both, joiner]"))
    eventually(lambda: readers(teams) == {"ours", "ours-2", "joiner"}, 10)
    assert readers(earlier) == {"joiner"}


def test_each_team_has_its_own_prefix_cache_and_usage(server):
    for key in ("ours", "ours-2", "theirs", KEY):
        usage = with_key(server, key).chat(model="own", **FIELDS).json["usage"]
    ours, again, theirs, operators = (g.sampling.cache_salt for g in server.backend.generations)
    assert (ours == again, ours == theirs, operators) == (True, False, "")
    tags = {"model": "own", "team": f"{MARK}s"}
    for kind in ("prompt_tokens", "completion_tokens"):
        counted = server.metrics[f"beamsplit_team_{kind}"]
        assert [value for value, own in counted if own == tags] == [usage[kind]]


def test_a_bad_edit_keeps_the_last_good_file_and_tells_operators_why(server, caplog):
    def problem(key):
        return with_key(server, key).send("/status").json["teams_problem"]

    (file := server.folder / "teams.yaml").write_text(TEAMS.replace("models: []", "modls: []"))
    assert "line 9: unknown field; did you mean 'models'?" in eventually(lambda: problem(KEY), 10)
    assert (problem("ours"), "that it still holds work" in caplog.text) == (None, True)
    file.write_text(TEAMS.replace("[nothing]", "[]"))
    eventually(lambda: with_key(server, "nothing").send("/status").status == 401, 10)
    assert problem(KEY) is None
