"""Embeddings and rerank over HTTP, on tiny models. tests/slow/retrieval has the real ones."""

import argparse
import json
import random

import numpy as np
import pytest
import torch
from transformers import AutoModel, AutoModelForSequenceClassification, AutoTokenizer

from beamsplit.errors import ReplicaLost
from graphs.verify.command import verify
from tests.inprocess import LocalBackend, serving
from tests.pictures import disc, image_part
from tests.scripted import say, scripted_model
from tests.support.tiny_retrieval import (
    POSITIONS,
    WIDTH,
    WORDS,
    on_transformers,
    tiny_embedder,
    tiny_reranker,
)

PROMPTS = {"query": "query: ", "passage": "passage: ", "marked": "[MASK] "}


class FlakyBackend(LocalBackend):
    losses = 0

    async def pool(self, *arguments):
        if self.losses:
            self.losses -= 1
            raise ReplicaLost("Lost.")
        return await super().pool(*arguments)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return {
        "vectors": tiny_embedder(tmp_path_factory.mktemp("vectors"), prompts=PROMPTS),
        "scores": tiny_reranker(tmp_path_factory.mktemp("scores")),
    }


@pytest.fixture(scope="module")
def server(folders):
    models = [on_transformers(name, folder) for name, folder in folders.items()]
    args = {"models": [*models, scripted_model("chat")], "fallback_model": "chat"}
    with serving(args, FlakyBackend) as endpoint:
        yield endpoint


@pytest.fixture(scope="module")
def tokenizer(folders):
    return AutoTokenizer.from_pretrained(folders["vectors"])


@pytest.fixture(scope="module")
def vector(folders, tokenizer):
    model = AutoModel.from_pretrained(folders["vectors"])

    @torch.no_grad()
    def of(text, **options):
        mean = model(**tokenizer(text, return_tensors="pt", **options))[0][0].mean(0)
        return (mean / mean.norm()).numpy()

    return of


@pytest.fixture(scope="module")
def score(folders, tokenizer):
    model = AutoModelForSequenceClassification.from_pretrained(folders["scores"])

    @torch.no_grad()
    def of(query, document, **options):
        pair = tokenizer([query], [document], return_tensors="pt", **options)
        return model(**pair).logits.sigmoid().item()

    return of


def words(count, seed=0):
    return " ".join(random.Random(seed).choices(WORDS, k=count))


def embed(server, inputs, **fields):
    answer = server.send("/v1/embeddings", {"input": inputs, **fields})
    assert answer.status == 200, answer.text
    return np.array([item["embedding"] for item in answer.json["data"]])


def rerank(server, query, documents, path="/v1/rerank", **fields):
    answer = server.send(path, {"query": query, "documents": documents, **fields})
    assert answer.status == 200, answer.text
    return answer.json["results"]


def close(actual, expected):
    np.testing.assert_allclose(actual, expected, atol=1e-5)


def test_many_texts_come_back_in_order_each_as_it_would_alone(server, vector):
    texts = [words(seed % 30, seed) for seed in range(150)]
    reply = server.client.embeddings.create(model="vectors", input=texts)
    assert [item.index for item in reply.data] == list(range(150))
    close([item.embedding for item in reply.data], [vector(text) for text in texts])
    tokens = sum(len(text.split()) + 2 for text in texts)
    assert (reply.model, reply.usage.prompt_tokens) == ("vectors", tokens)
    assert server.metrics["beamsplit_prompt_tokens"][-1] == (tokens, {"model": "vectors"})


def test_every_form_of_input_gives_the_same_vector(server, tokenizer, vector):
    text = "the cat sat"
    ids = tokenizer.encode(text)
    for form in (text, [text], ids, [ids], {"text": text}, [{"type": "text", "text": text}]):
        close(embed(server, form), [vector(text)])
    close(embed(server, ids[1:-1], add_special_tokens=True), [vector(text)])
    bare = vector(text, add_special_tokens=False)
    close(embed(server, [text, ids[1:-1]], add_special_tokens=False), [bare, bare])
    close(embed(server, ["7", "8"]), [vector("7"), vector("8")])


def test_dimensions_cuts_a_vector_and_normalises_it_again(server, vector):
    start = vector("a dog")[:8]
    reply = server.client.embeddings.create(model="vectors", input=["a dog", "a"], dimensions=8)
    close(reply.data[0].embedding, start / np.linalg.norm(start))
    assert np.linalg.norm(embed(server, "a dog", use_activation=False)) > 2


def test_a_prompt_comes_from_the_checkpoint(server, vector):
    close(embed(server, "a cat", prompt_name="query"), [vector("query: a cat")])
    close(embed(server, "a cat", input_type="search_query"), [vector("query: a cat")])
    close(embed(server, "a cat", input_type="document"), [vector("passage: a cat")])


def test_only_the_checkpoint_can_write_a_special_token(server, vector):
    close(embed(server, "a [SEP] cat"), [vector("a [ sep ] cat")])
    close(embed(server, "[MASK]", prompt_name="marked"), [vector("[MASK] [ mask ]")])


def test_truncation_keeps_the_frame_and_the_prompt(server, vector):
    text = words(5000)
    first, last = (" ".join(part) for part in (text.split()[:30], text.split()[-6:]))
    assert embed(server, first).shape == (1, WIDTH)
    close(embed(server, text, truncate=True), [vector(first)])
    close(embed(server, text, truncate_prompt_tokens=-1), [vector(first)])
    left = {"truncate_prompt_tokens": 10, "truncation_side": "left", "prompt_name": "query"}
    close(embed(server, text, **left), [vector(f"query: {last}")])


@pytest.mark.parametrize(
    ("body", "param", "says"),
    [
        ({"input": ["a", words(31)]}, "input[1]", "has 33 tokens; model 'vectors' holds 32"),
        ({"input": "a " * 100_000}, "input", "200,000 characters"),
        ({"input": ["a" * 2048] * 2049}, "input", "2,049 inputs, and the limit is 2,048"),
        ({"input": []}, "input", "at least one"),
        ({}, "input", "at least one"),
        ({"input": "", "add_special_tokens": False}, "input", "is empty"),
        ({"input": [2, 99_999, 3]}, "input", "token id 99,999"),
        ({"input": [[7, 8]]}, "input[0]", "check_embedding_ctx_length"),
        ({"input": [2, -1, 3]}, "input[1]", "-1"),
        ({"input": [{"audio": "a"}]}, "input[0]", "either text or an image"),
        ({"input": [image_part(disc("red"))]}, "input[0]", "takes no images"),
        ({"messages": [{"content": [{"text": "a"}]}]}, "messages", "one image"),
        ({"input": "a", "dimensions": WIDTH + 1}, "dimensions", f"has {WIDTH}"),
        ({"input": "a", "prompt_name": "nope"}, "prompt_name", "query, passage, marked"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format", "base64"),
        ({"input": "a", "embed_dtype": "float16"}, "embed_dtype", "float32"),
        ({"input": "a a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "adds 2 tokens"),
        ({"input": ["a", None]}, "input[1]", "got None"),
        ({"input": "a", "task": "retrieval.query"}, "task", "input_type"),
        ({"input": "a", "embedding_type": "binary"}, "embedding_type", "'float' or 'base64'"),
        ({"input": "a", "dimension": 8}, "dimension", "dimensions"),
        ({"input": "a", "padding": "max_length"}, "padding", "checkpoint"),
    ],
)
def test_a_bad_embedding_request_names_its_field(server, body, param, says):
    answer = server.send("/v1/embeddings", body)
    assert (answer.status, answer.error["param"]) == (400, param)
    assert says in answer.error["message"]


def test_documents_are_ranked_by_the_cross_encoders_score(server, score):
    documents = [words(seed % 20, seed) for seed in range(1, 40)]
    results = rerank(server, "a cat", documents)
    expected = [score("a cat", document) for document in documents]
    close([result["relevance_score"] for result in results], sorted(expected, reverse=True))
    for result in results:
        close(result["relevance_score"], expected[result["index"]])
        assert result["document"] == {"text": documents[result["index"]]}
    best = [{key: result[key] for key in ("index", "relevance_score")} for result in results[:2]]
    assert rerank(server, "a cat", documents, "/v2/rerank", top_n=2) == best
    assert rerank(server, "a cat", documents, "/rerank", top_n=2, return_documents=False) == best


def test_other_servers_spellings_are_honoured(server):
    def embedded(**fields):
        return server.send("/v1/embeddings", {"input": "a", **fields}).json["data"]

    own = embedded(use_activation=False, dimensions=4)
    assert embedded(normalize=False, output_dimension=4) == own != embedded(dimensions=4)
    assert len(rerank(server, "a", ["a", "a " * 99], top_k=1, truncation=True)) == 1


def test_a_body_may_start_with_a_byte_order_mark(server):
    assert server.send("/v1/embeddings", '{"input": "a"}'.encode("utf-8-sig")).status == 200


def test_a_document_may_be_an_object(server, score):
    document = {"title": "a dog", "text": "the mat", "year": 1999}
    for fields, text in (({}, "the mat"), ({"rank_fields": ["title", "text"]}, "a dog the mat")):
        (result,) = rerank(server, "a cat", [document], **fields)
        close(result["relevance_score"], score("a cat", text))


@pytest.mark.parametrize("lengths", [(5, 90), (90, 5), (40, 40), (41, 40), (40, 41), (30, 32)])
def test_a_pair_is_truncated_as_transformers_does(server, score, lengths):
    query, document = words(lengths[0], 1), words(lengths[1], 2)
    (result,) = rerank(server, query, [document], truncate=True)
    close(result["relevance_score"], score(query, document, truncation=True))


def test_max_tokens_per_doc_cuts_only_the_document(server, score):
    query, document = words(40, 1), words(90, 2)
    for limit, length in ((4096, POSITIONS), (5, 48)):
        (result,) = rerank(server, query, [document], max_tokens_per_doc=limit)
        expected = score(query, document, truncation="only_second", max_length=length)
        close(result["relevance_score"], expected)


@pytest.mark.parametrize(
    ("body", "param", "says"),
    [
        ({"documents": ["a", words(61)]}, "documents[1]", "have 65 tokens"),
        ({"query": words(61), "max_tokens_per_doc": 9}, "query", "leaves no room"),
        ({"documents": []}, "documents", "at least 1"),
        ({"documents": [{"image": "a"}]}, "documents[0]", "no text in 'text'"),
        ({"top_n": -1}, "top_n", "-1"),
        ({"max_chunks_per_doc": 10}, "max_chunks_per_doc", "one piece"),
        ({"add_special_tokens": False}, "add_special_tokens", "needs them"),
    ],
)
def test_a_bad_rerank_request_names_its_field(server, body, param, says):
    answer = server.send("/v1/rerank", {"query": "a", "documents": ["a"], **body})
    assert (answer.status, answer.error["param"]) == (400, param)
    assert says in answer.error["message"]


BODIES = {
    "/v1/chat/completions": {"messages": say("Hi")},
    "/v1/embeddings": {"input": "a"},
    "/v1/rerank": {"query": "a", "documents": ["a"]},
}
ROUTES = dict(zip(("chat", "vectors", "scores"), BODIES, strict=True))


@pytest.mark.parametrize(("right", "path"), ROUTES.items())
def test_a_model_of_another_task_names_its_own_route(server, right, path):
    assert server.send(path, {"model": "auto", **BODIES[path]}).json["model"] == right
    for wrong in ROUTES.keys() - {right}:
        answer = server.send(path, {"model": wrong, **BODIES[path]})
        assert (answer.status, answer.error["code"]) == (400, "wrong_task")
        assert f"at {ROUTES[wrong]}. For this route, use one of: {right}." in answer.text
        assert server.metrics["beamsplit_requests"][-1][1] == {"model": wrong, "status": "400"}


def test_a_chat_model_is_no_fallback_for_an_unknown_embedding_model(server):
    assert server.send("/v1/embeddings", {"model": "unknown", "input": "a"}).status == 404


def test_the_models_are_listed_with_their_tasks_and_lengths(server):
    cards = server.send("/v1/models").json["data"]
    assert [card["task"] for card in cards] == ["embed", "rerank", "generate"]
    states = server.states()
    assert [states[name]["max_model_len"] for name in ("vectors", "scores")] == [32, POSITIONS]


def test_a_call_moves_on_from_a_lost_replica_a_bounded_number_of_times(server, vector):
    server.backend.losses = 2
    close(embed(server, "a cat"), [vector("a cat")])
    server.backend.losses = 3
    assert server.send("/v1/embeddings", {"input": "a cat"}).status == 503


def test_verify_checks_each_model_by_its_task(server, capsys):
    models = ["vectors", "scores"]
    verify(argparse.Namespace(url=server.url, key="", model=models, timeout=60, json=True))
    results = json.loads(capsys.readouterr().out)["results"]
    found = [(result["model"], result["check"], result["outcome"]) for result in results]
    assert found == [("vectors", "embed", "passed"), ("scores", "rerank", "passed")]
