"""A real graph with keys, reached through other people's clients."""

import cohere
import numpy as np
import pytest
from langchain_core.vectorstores import InMemoryVectorStore
from langchain_openai import OpenAIEmbeddings

from tests.pictures import disc, image_part
from tests.servers import KEY, beamsplit_serve, downloaded, write_config
from tests.slow.retrieval.engines import SOURCES
from tests.suites.verify import passed_checks
from tests.tiny_retrieval import on_transformers

QUESTION = "When does the boat go?"
TEXTS = ["Rye bread keeps for a week.", "The night ferry leaves at eleven.", "Owls hunt by ear."]


@pytest.fixture(scope="module")
def endpoint(tmp_path_factory):
    names = ("minilm", "marco", "siglip")
    models = [on_transformers(name, downloaded(SOURCES[name])) for name in names]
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
    states = {name: (s["state"], s["max_model_len"]) for name, s in endpoint.states().items()}
    assert states == {"minilm": ("ready", 256), "marco": ("ready", 512), "siglip": ("ready", 64)}
    checks = {"minilm": ["embed"], "marco": ["rerank"], "siglip": ["embed", "photo"]}
    assert passed_checks(endpoint) == checks
    assert f"curl {endpoint.url}/v1/embeddings" in endpoint.process.output
