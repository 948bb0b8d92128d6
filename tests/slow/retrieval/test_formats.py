"""Tiny models that sentence-transformers saves itself, with what the real ones here do not use."""

import shutil
import string

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.modules import LogitScore
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    Dropout,
    LayerNorm,
    Normalize,
    Pooling,
    Transformer,
)
from transformers import (
    CLIPConfig,
    CLIPImageProcessor,
    CLIPModel,
    CLIPProcessor,
    CLIPTokenizer,
    Qwen3ForCausalLM,
    Qwen3ForSequenceClassification,
    Qwen3Model,
)

from beamsplit.checkpoints import modules as our_modules
from beamsplit.checkpoints.pooling import INPUT_KEYS
from beamsplit.pipeline.models import load_model
from beamsplit.settings import ModelSettings
from tests.pictures import image_part, scene
from tests.slow.retrieval.engines import ENGINES, served
from tests.support.templates import real_templates
from tests.support.tiny_retrieval import WIDTH, tiny_bert, tiny_decoder, tiny_reranker
from tests.tiny import tiny_checkpoint

TEXTS = ["the cat sat on the mat", "a dog", "the dog ran on a mat. the cat sat."]


def save(model, folder, **options):
    """Nothing that sentence-transformers writes for these models may be named as ignored."""
    model.save(str(folder), **options)
    assert list(load_model(ModelSettings(name="m", source=str(folder))).name_ignored()) == []
    return folder


def rerank(folder, documents, engine="transformers"):
    with served(engine, [{"name": "m", "source": str(folder)}]) as server:
        answer = server.send(
            "/v1/rerank", {"query": "a cat", "documents": documents, "truncate": True}
        )
    assert answer.status == 200, answer.text
    return [r["relevance_score"] for r in sorted(answer.json["results"], key=lambda r: r["index"])]


def embed(folder, settings=None, engine="transformers", **fields):
    with served(engine, [{"name": "m", "source": str(folder), **(settings or {})}]) as server:
        answer = server.send("/v1/embeddings", {"input": TEXTS, **fields})
    assert answer.status == 200, answer.text
    return [item["embedding"] for item in answer.json["data"]]


@pytest.mark.parametrize("include_prompt", [True, False])
def test_every_pooling_mode_with_a_default_prompt(tmp_path, include_prompt):
    pooling = Pooling(WIDTH, Pooling.POOLING_MODES, include_prompt=include_prompt)
    modules = [Transformer(str(tiny_bert(tmp_path / "bert"))), pooling]
    prompts = {"prompts": {"query": "query: "}, "default_prompt_name": "query"}
    model = SentenceTransformer(modules=modules, device="cpu", **prompts)
    save(model, tmp_path / "model")
    np.testing.assert_allclose(embed(tmp_path / "model"), model.encode(TEXTS), atol=1e-4)


def test_dense_layers_and_a_shorter_length(tmp_path):
    encoder = Transformer(str(tiny_bert(tmp_path / "bert")), max_seq_length=8)
    dense = [Dense(WIDTH, 48), Dense(48, 16, bias=False, activation_function=torch.nn.Identity())]
    modules = [encoder, Pooling(WIDTH, "cls"), *dense, Normalize()]
    model = SentenceTransformer(modules=modules, device="cpu")
    save(model, tmp_path / "model")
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
    save(model, tmp_path / "model")
    with served("transformers", [{"name": "m", "source": str(tmp_path / "model")}]) as server:
        results = server.send("/v1/rerank", {"query": "a cat", "documents": TEXTS}).json["results"]
    expected = model.rank("a cat", TEXTS)
    assert [result["index"] for result in results] == [each["corpus_id"] for each in expected]
    scores = [result["relevance_score"] for result in results]
    np.testing.assert_allclose(scores, [each["score"] for each in expected], atol=1e-4)


def test_layer_norm_dropout_and_residual_layers(tmp_path):
    norm = LayerNorm(16)
    torch.nn.init.normal_(norm.norm.weight)
    dense = [Dense(WIDTH, WIDTH, use_residual=True), Dense(WIDTH, 16, use_residual=True)]
    modules = [Transformer(str(tiny_bert(tmp_path / "bert"))), Pooling(WIDTH), Dropout(), *dense]
    model = SentenceTransformer(modules=[*modules, norm], device="cpu")
    np.testing.assert_allclose(
        embed(save(model, tmp_path / "model")), model.encode(TEXTS), atol=1e-4
    )


@pytest.mark.parametrize("engine", ENGINES)
def test_a_templated_embedder_with_a_pickled_dense_layer(tmp_path, engine):
    decoder = tiny_decoder(tmp_path / "qwen", Qwen3Model, real_templates()["qwen3"])
    options = {"chat_template": {"add_generation_prompt": True}}
    modules = [Transformer(str(decoder), processing_kwargs=options), Pooling(128, "lasttoken")]
    prompts = {"query": "Find a pet."}
    model = SentenceTransformer(modules=[*modules, Dense(128, 16)], prompts=prompts, device="cpu")
    folder = save(model, tmp_path / "model", safe_serialization=False)
    assert (folder / "2_Dense" / "pytorch_model.bin").exists()
    texts = [*TEXTS, "the cat sat. " * 99]
    vectors = embed(folder, engine=engine, input=texts, input_type="query", truncate=True)
    np.testing.assert_allclose(vectors, model.encode_query(texts), atol=1e-3)


@pytest.mark.parametrize("engine", ENGINES)
@pytest.mark.parametrize("head", ["classifier", "yes and no", "yes alone"])
def test_a_decoder_reranks_through_its_template(tmp_path, head, engine):
    if head == "classifier":
        source = tiny_decoder(tmp_path / "qwen", Qwen3ForSequenceClassification, num_labels=1)
    else:
        source = tiny_decoder(
            tmp_path / "qwen", Qwen3ForCausalLM, tie_word_embeddings=head == "yes and no"
        )
    model = CrossEncoder(str(source), prompts={"query": "Be strict"}, default_prompt_name="query")
    if head == "yes alone":
        model[1].false_token_id = None
    documents = [*TEXTS, "", "the cat sat. " * 99]
    expected = model.predict([("a cat", document) for document in documents], batch_size=1)
    assert len(set(expected)) == len(documents)
    scores = rerank(save(model, tmp_path / "model"), documents, engine)
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_a_cross_encoder_of_a_pooling_and_dense_layers(tmp_path):
    score = Dense(WIDTH, 1, activation_function=None, module_output_name="scores")
    head = [Pooling(WIDTH, "cls"), Dense(WIDTH, WIDTH), LayerNorm(WIDTH), score]
    model = CrossEncoder(modules=[Transformer(str(tiny_bert(tmp_path / "bert"))), *head])
    expected = model.predict([("a cat", text) for text in TEXTS])
    np.testing.assert_allclose(rerank(save(model, tmp_path / "model"), TEXTS), expected, atol=1e-4)


def test_every_key_that_a_served_module_saves_is_read():
    for module in (Pooling, Dense, LayerNorm, Normalize, LogitScore):
        assert {*module.config_keys} <= our_modules.KEYS[module.__name__]
    read = {key.partition(".")[0] for key in INPUT_KEYS}
    # That one belongs to multi-vector models, and is named as ignored.
    assert {*Transformer.config_keys} - read == {"query_expansion"}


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
