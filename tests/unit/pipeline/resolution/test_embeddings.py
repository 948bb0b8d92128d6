"""One name never gives vectors from two embedding models."""

import pytest

from beamsplit.errors import ConfigError
from beamsplit.settings import parse_settings
from graphs.app import build
from graphs.preflight import find_mistakes
from tests.inprocess import serving
from tests.scripted import scripted_model
from tests.support.tiny_retrieval import on_transformers, tiny_embedder

MIXED = "route 'search' would mix the vectors of 'one' and 'other'"


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    one, other = (tiny_embedder(tmp_path_factory.mktemp(name)) for name in ("one", "other"))
    return [
        on_transformers("absent", one / "absent"),
        on_transformers("one", one),
        on_transformers("twin", one),
        on_transformers("other", other, aliases=["new"]),
        scripted_model("chat"),
    ]


def routed(models, *fallbacks):
    route = {"name": "search", "targets": [{"model": "one"}], "fallbacks": fallbacks}
    return {"models": models, "routes": [route]}


def test_check_and_a_deploy_refuse_a_route_over_two_embedding_models(models):
    (mistake,) = find_mistakes(parse_settings(routed(models[1:], "twin", "new")))
    assert mistake.startswith(MIXED)
    with pytest.raises(ConfigError, match=MIXED):
        build(routed(models[1:], "other"))
    assert not list(find_mistakes(parse_settings(routed(models[1:], "twin", "chat"))))


def test_a_server_that_has_such_a_route_gives_no_vector_for_it(models):
    with serving(routed(models, "other")) as server:
        answer = server.send("/v1/embeddings", {"model": "search", "input": "a cat"})
        assert (answer.status, MIXED in answer.error["message"]) == (503, True)
        assert server.send("/v1/embeddings", {"model": "other", "input": "a cat"}).status == 200
        # `auto` means the first embedding model, even while that cannot be loaded.
        assert server.send("/v1/embeddings", {"model": "auto", "input": "a cat"}).status == 503
