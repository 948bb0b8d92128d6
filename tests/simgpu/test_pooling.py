"""Embeddings from a tiny CLIP, whose images pass through vLLM's two caches."""

import string

import numpy as np
import pytest
from transformers import CLIPConfig, CLIPImageProcessor, CLIPProcessor, CLIPTokenizer
from vllm.outputs import RequestError

from beamsplit.engines.vllm.pooling import _make_prompt
from tests.inprocess import serving
from tests.pictures import image_part, scene
from tests.tiny import TOWER

WIDTH = 512


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("clip")
    letters = [letter + end for letter in string.ascii_lowercase for end in ("", "</w>")]
    pieces = [*letters, "<|startoftext|>", "<|endoftext|>"]
    tokenizer = CLIPTokenizer({piece: index for index, piece in enumerate(pieces)}, [])
    CLIPProcessor(CLIPImageProcessor(), tokenizer).save_pretrained(folder)
    CLIPConfig(
        text_config={"vocab_size": len(tokenizer)},
        vision_config=TOWER | {"patch_size": 32},
        architectures=["CLIPModel"],
    ).save_pretrained(folder)
    model = {"name": "clip", "source": str(folder), "engine_args": {"disable_log_stats": True}}
    with serving({"models": [model]}) as server:
        vectors(embed(server, "start"))
        yield server
        server.backend.engines.pop("clip").shutdown()


def embed(server, content):
    return server.send("/v1/embeddings", {"model": "clip", "input": content})


def vectors(answer):
    assert answer.status == 200, answer.text
    return [item["embedding"] for item in answer.json["data"]]


def test_each_input_gets_its_own_vector(server):
    cat, dog, again, photo = vectors(
        embed(server, ["a cat", "a dog", "a cat", image_part(scene(1))])
    )
    assert cat == again != dog != photo
    assert np.shape([cat, dog, photo]) == (3, WIDTH)


def test_an_image_that_an_abandoned_request_marked_as_sent_is_sent_again(server, monkeypatch):
    engine = server.backend.engines["clip"]
    pool = engine.pool

    async def abandon_and_pool(inputs):
        await engine._llm.renderer.render_cmpl_async([_make_prompt(inputs[0])])
        return await pool(inputs)

    with monkeypatch.context() as patch:
        patch.setattr(engine, "pool", abandon_and_pool)
        retried = vectors(embed(server, image_part(scene(2))))
    assert retried == vectors(embed(server, image_part(scene(2))))
    assert len(retried[0]) == WIDTH


def test_an_input_that_keeps_failing_gets_an_error_and_no_vector(server, monkeypatch):
    llm = server.backend.engines["clip"]._llm
    encode, tries = llm.encode, []

    async def failing(*arguments):
        async for output in encode(*arguments):
            output.error = RequestError("multimodal_cache_miss", "Missed.", retryable=True)
            tries.append(output)
            yield output

    monkeypatch.setattr(llm, "encode", failing)
    assert "multimodal_cache_miss" in embed(server, "a cat").error["message"]
    assert len(tries) == 2
