"""Tiny models that sentence-transformers saves itself, with what the real ones here do not use."""

import shutil
import string

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Normalize,
    Pooling,
    Transformer,
)
from transformers import CLIPConfig, CLIPImageProcessor, CLIPModel, CLIPProcessor, CLIPTokenizer

from tests.pictures import image_part, scene
from tests.slow.retrieval.engines import served
from tests.tiny import tiny_checkpoint
from tests.tiny_retrieval import WIDTH, tiny_bert, tiny_reranker

TEXTS = ["the cat sat on the mat", "a dog", "the dog ran on a mat. the cat sat."]


def embed(folder, settings=None, **fields):
    with served(
        "transformers", [{"name": "m", "source": str(folder), **(settings or {})}]
    ) as server:
        answer = server.send("/v1/embeddings", {"input": TEXTS, **fields})
    assert answer.status == 200, answer.text
    return [item["embedding"] for item in answer.json["data"]]


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_with_a_default_prompt(tmp_path, include_prompt):
    pooling = Pooling(WIDTH, Pooling.POOLING_MODES, include_prompt=include_prompt)
    modules = [Transformer(str(tiny_bert(tmp_path / "bert"))), pooling]
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    model = SentenceTransformer(modules=modules, device="cpu", **prompts)
    model.save(str(tmp_path / "model"))
    np.testing.assert_allclose(embed(tmp_path / "model"), model.encode(TEXTS), atol=1e-4)


def test_dense_layers_and_a_shorter_length(tmp_path):
    encoder = Transformer(str(tiny_bert(tmp_path / "bert")), max_seq_length=8)
    dense = [Dense(WIDTH, 48), Dense(48, 16, bias=False, activation_function=torch.nn.Identity())]
    modules = [encoder, Pooling(WIDTH, "cls"), *dense, Normalize()]
    model = SentenceTransformer(modules=modules, device="cpu")
    model.save(str(tmp_path / "model"))
    vectors = embed(tmp_path / "model", truncate=True)
    np.testing.assert_allclose(vectors, model.encode(TEXTS), atol=1e-4)


def test_a_checkpoint_with_no_modules_pools_as_sentence_transformers_would(tmp_path):
    decoder = tmp_path / "decoder"
    shutil.copytree(tiny_checkpoint("text"), decoder, ignore=shutil.ignore_patterns("*.jinja"))
    for folder in (tiny_bert(tmp_path / "encoder"), decoder):
        expected = SentenceTransformer(str(folder), device="cpu").encode(TEXTS)
        np.testing.assert_allclose(embed(folder, {"task": "embed"}), expected, atol=1e-4)


@pytest.mark.parametrize("activation", [None, torch.nn.Identity()])
def test_a_cross_encoder_keeps_its_activation(tmp_path, activation):
    model = CrossEncoder(str(tiny_reranker(tmp_path / "bert")), activation_fn=activation)
    model.save(str(tmp_path / "model"))
    with served("transformers", [{"name": "m", "source": str(tmp_path / "model")}]) as server:
        results = server.send("/v1/rerank", {"query": "a cat", "documents": TEXTS}).json["results"]
    expected = model.rank("a cat", TEXTS)
    assert [result["index"] for result in results] == [each["corpus_id"] for each in expected]
    scores = [result["relevance_score"] for result in results]
    np.testing.assert_allclose(scores, [each["score"] for each in expected], atol=1e-4)


def test_clip_gives_what_transformers_gives(tmp_path):
    letters = [letter + end for letter in string.ascii_lowercase + "." for end in ("", "</w>")]
    vocabulary = {t: i for i, t in enumerate([*letters, "<|startoftext|>", "<|endoftext|>"])}
    images = CLIPImageProcessor(size={"shortest_edge": 64}, crop_size=64)
    processor = CLIPProcessor(images, CLIPTokenizer(vocabulary, []))
    tower = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    tower["num_attention_heads"] = 2
    ids = {"vocab_size": len(vocabulary), "bos_token_id": 54, "eos_token_id": 55}
    torch.manual_seed(0)
    config = CLIPConfig(text_config=tower | ids, vision_config=tower | {"image_size": 64})
    model = CLIPModel(config).eval()
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    pictures = [scene(1), scene(2, (200, 420))]
    with torch.no_grad():
        output = model(**processor(pictures, TEXTS, padding=True, return_tensors="pt"))
    vectors = embed(tmp_path, input=[*TEXTS, *map(image_part, pictures)])
    np.testing.assert_allclose(vectors[:3], output.text_embeds, atol=1e-4)
    np.testing.assert_allclose(vectors[3:], output.image_embeds, atol=2e-3)
