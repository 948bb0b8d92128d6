"""A real graph with keys, reached through other people's clients."""

import cohere
import numpy as np
import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

from tests.pictures import disc, image_part
from tests.servers import KEY, beamsplit_serve, write_config
from tests.slow.retrieval.engines import SOURCES
from tests.suites.verify import TEXT_CHECKS, passed_checks
from tests.support.downloads import downloaded
from tests.support.tiny_retrieval import on_transformers, write_adapter
from tests.tiny import tiny_checkpoint

QUESTION = "When does the boat go?"
TEXTS = ["Rye bread keeps for a week.", "The night ferry leaves at eleven.", "Owls hunt by ear."]


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    names = ("minilm", "marco", "siglip")
    models = [on_transformers(name, downloaded(SOURCES[name])) for name in names]
    adapters = []
    for name, width in (("tuned", 128), ("wide", 256)):
        folder = tmp_path_factory.mktemp(name)
        write_adapter(folder, {"model.layers.0.self_attn.o_proj": (width, width)})
        adapters.append({"name": name, "source": str(folder)})
    models.append(on_transformers("base", tiny_checkpoint("text"), adapters=adapters))
    no_cpu = {"resources": {"cpus": 0}}
    args = {"models": models, "ingress": no_cpu, "media": no_cpu}
    config = write_config(tmp_path_factory.mktemp("graph"), args)
    with beamsplit_serve("--config", config, BEAMSPLIT_API_KEYS=KEY) as server:
        yield server


def test_langchain_indexes_and_searches(endpoint):
    embeddings = OpenAIEmbeddings(
        model="minilm", base_url=f"{endpoint.url}/v1", api_key=KEY, check_embedding_ctx_length=False
    )
    store = InMemoryVectorStore.from_texts([*TEXTS, *map(str, range(300))], embeddings)
    assert store.similarity_search(QUESTION, k=1)[0].page_content == TEXTS[1]


def test_coheres_clients_rerank(endpoint):
    ask = {"model": "marco", "query": QUESTION, "top_n": 2}
    second = cohere.ClientV2(base_url=endpoint.url, api_key=KEY)
    best, other = second.rerank(**ask, documents=TEXTS).results
    assert best.index == 1 and best.relevance_score > other.relevance_score

    first = cohere.Client(base_url=endpoint.url, api_key=KEY)
    ranking = first.rerank(**ask, documents=[{"text": t} for t in TEXTS], return_documents=True)
    assert ranking.results[0].document.text == TEXTS[1]

    with pytest.raises(cohere.UnauthorizedError):
        cohere.ClientV2(base_url=endpoint.url, api_key="wrong").rerank(**ask, documents=TEXTS)
    with pytest.raises(cohere.BadRequestError, match="/v1/embeddings"):
        second.rerank(model="minilm", query=QUESTION, documents=TEXTS)


def test_an_image_from_the_media_tiers_cache_gives_the_same_vector(endpoint):
    body = {"model": "siglip", "input": image_part(disc("green"))}
    first, again = (endpoint.send("/v1/embeddings", body).json["data"][0] for _ in range(2))
    np.testing.assert_allclose(first["embedding"], again["embedding"], atol=1e-6)


def test_status_verify_and_the_welcome_know_the_tasks(endpoint):
    states = endpoint.states()
    for name, length in {"minilm": 256, "marco": 512, "siglip": 64}.items():
        assert (states[name]["state"], states[name]["max_model_len"]) == ("ready", length)
    checks = {"minilm": ["embed"], "marco": ["rerank"], "siglip": ["embed", "photo"]}
    checks["tuned"] = TEXT_CHECKS
    assert passed_checks(endpoint, *(f"--model={name}" for name in checks)) == checks
    assert f"curl {endpoint.url}/v1/embeddings" in endpoint.process.output


def test_an_adapter_is_served_by_its_bases_replica_and_an_unfit_one_is_named(endpoint):
    ask = {"prompt": QUESTION, "max_tokens": 8, "temperature": 0}
    base, tuned, wide = (
        endpoint.send("/v1/completions", {"model": name, **ask})
        for name in ("base", "tuned", "wide")
    )
    assert base.json["choices"][0]["text"] != tuned.json["choices"][0]["text"]
    assert (wide.status, wide.error["code"]) == (503, "model_failed")
    states = endpoint.states()
    assert (states["tuned"]["state"], states["wide"]["state"]) == ("ready", "failed")
    assert f"warning: {states['wide']['detail']}" in endpoint.process.output
