"""Embeddings and rerank do what a checkpoint's files, and the model's config, say."""

import os
import shutil

import numpy as np
import pytest
import torch
from huggingface_hub.utils import filter_repo_objects
from transformers import AutoModel, AutoTokenizer, Qwen3Model

from beamsplit.checkpoint import Checkpoint
from beamsplit.settings import ModelSettings
from tests.inprocess import serving
from tests.support.tiny_retrieval import (
    MODULES,
    WIDTH,
    on_transformers,
    tiny_decoder,
    tiny_embedder,
    tiny_reranker,
    update_json,
    write_json,
    write_modules,
)

TEXT, LONG = "the cat sat", "the dog ran " * 40 + "on a mat"
POOLED = {kind: MODULES[kind] for kind in ("Transformer", "Pooling")}


def served(folder, **settings):
    return serving({"models": [on_transformers("m", folder, **settings)]})


def embed(server, text=TEXT, **fields):
    answer = server.send("/v1/embeddings", {"input": text, **fields})
    return answer.json["data"][0]["embedding"] if answer.status == 200 else answer.error["message"]


def score(server, path="/v1/rerank", document=TEXT, **fields):
    answer = server.send(path, {"query": "a cat", "documents": [document], **fields})
    return answer.json["results"][0]["relevance_score"] if answer.status == 200 else answer.status


@pytest.mark.parametrize(
    ("file", "keys", "ends"),
    [
        ("tokenizer_config.json", {"add_eos_token": True}, "{}<|im_end|>"),
        ("tokenizer_config.json", {"add_bos_token": True}, "<|im_start|>{}"),
        ("sentence_bert_config.json", {"tokenizer_args": {"add_eos_token": True}}, "{}<|im_end|>"),
    ],
)
def test_a_last_token_embedder_gets_the_tokens_that_its_config_adds(tmp_path, file, keys, ends):
    write_modules(tiny_decoder(tmp_path, Qwen3Model), POOLED)
    write_json(tmp_path / "1_Pooling" / "config.json", {"pooling_mode_lasttoken": True})
    ids = AutoTokenizer.from_pretrained(tmp_path)(ends.format(TEXT), return_tensors="pt")
    expected = AutoModel.from_pretrained(tmp_path)(**ids)[0][0, -1].detach()
    update_json(tmp_path / file, **keys)
    with served(tmp_path) as server:
        np.testing.assert_allclose(embed(server), expected, atol=1e-4)


@pytest.mark.parametrize(
    ("query", "document"),
    [
        ("search_query", "search_document"),
        ("Retrieval-query", "Retrieval-document"),
        ("retrieval.query", "retrieval.passage"),
    ],
)
def test_input_type_finds_its_prompt_under_the_checkpoints_own_name(tmp_path, query, document):
    prompts = {"query": "", "sts_query": "on ", query: "a ", document: "the ", "Clustering": "mat "}
    with served(tiny_embedder(tmp_path, prompts=prompts)) as server:
        for kinds, lead in (("search_query query", "a"), ("search_document passage", "the")):
            for kind in kinds.split():
                assert embed(server, input_type=kind) == embed(server, f"{lead} {TEXT}")
        assert embed(server, input_type="clustering") == embed(server, f"mat {TEXT}")
        assert embed(server, input_type="classification") == embed(server)


def test_input_type_does_not_guess_between_prompts(tmp_path):
    with served(tiny_embedder(tmp_path, prompts={"sts_query": "a", "code_query": "b"})) as server:
        assert "sts_query, code_query. Send one" in embed(server, input_type="query")


def test_a_checkpoint_that_gives_logits_gives_scores_when_asked_and_on_coheres_route(tmp_path):
    stated = {"sbert_ce_default_activation_function": "torch.nn.modules.linear.Identity"}
    with served(tiny_reranker(tmp_path, **stated)) as server:
        logit = score(server)
        assert logit == score(server, "/v2/rerank", use_activation=False)
        expected = pytest.approx(1 / (1 + np.exp(-logit)))
        assert score(server, use_activation=True) == score(server, "/v2/rerank") == expected


def test_coheres_route_cuts_a_long_document_unless_it_is_told_not_to(tmp_path):
    with served(tiny_reranker(tmp_path)) as server:
        assert score(server, "/v2/rerank", LONG) == score(server, document=LONG, truncate=True) < 1
        assert score(server, "/v2/rerank", LONG, truncate=False) == 400
    with served(tmp_path, truncate=False) as server:
        assert score(server, "/v2/rerank", LONG) == 400
    with served(tmp_path, truncate=True) as server:
        assert score(server, document=LONG) < 1


def test_the_config_can_cut_long_inputs_and_a_request_overrides_it(tmp_path):
    first, last = " ".join(LONG.split()[:30]), " ".join(LONG.split()[-30:])
    with served(tiny_embedder(tmp_path), truncate=True) as server:
        assert embed(server, LONG) == embed(server, LONG, truncate="END") == embed(server, first)
        assert embed(server, LONG, truncate="START") == embed(server, last)
        for off in (False, "NONE"):
            assert "holds 32 tokens" in embed(server, LONG, truncate=off)
    update_json(tmp_path / "tokenizer_config.json", truncation_side="left")
    with served(tmp_path, truncate=True) as server:
        assert embed(server, LONG) == embed(server, last)
        assert embed(server, LONG, truncation_side="right") == embed(server, first)


def test_a_query_has_the_checkpoints_own_limit_under_the_files_older_name(tmp_path):
    (tiny_embedder(tmp_path) / "sentence_bert_config.json").unlink()
    write_json(tmp_path / "sentence_roberta_config.json", {"query_length": 5})
    with served(tmp_path, truncate=True) as server:
        assert embed(server, LONG, input_type="query") == embed(server, "the dog ran")
        assert embed(server, LONG) != embed(server, "the dog ran")


class Planted:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_a_pickled_dense_layer_is_loaded_as_weights_only(tmp_path):
    with served(tiny_embedder(tmp_path, modules=POOLED)) as server:
        pooled = torch.tensor(embed(server))
    write_modules(tmp_path, POOLED | {"Dropout": "2", "Dense": "3"})
    write_json(tmp_path / "3" / "config.json", {"in_features": WIDTH, "out_features": 8})
    linear, file = torch.nn.Linear(WIDTH, 8), tmp_path / "3" / "pytorch_model.bin"
    torch.save(linear.state_dict(prefix="linear."), file)
    with served(tmp_path) as server:
        np.testing.assert_allclose(embed(server), linear(pooled).tanh().detach(), atol=1e-5)
    torch.save({"linear.weight": Planted(tmp_path / "planted")}, file)
    with served(tmp_path) as server:
        assert isinstance(embed(server), str)
    assert not (tmp_path / "planted").exists()


def test_a_pickled_dense_layer_is_downloaded_beside_safetensors(tmp_path, monkeypatch):
    repository, cache = tiny_embedder(tmp_path / "hub", POOLED | {"Dense": "2"}), tmp_path / "cache"
    write_json(repository / "2" / "config.json", {"out_features": 8})
    for name in ("pytorch_model.bin", "2/pytorch_model.bin"):
        (repository / name).touch()
    files = [str(path.relative_to(repository)) for path in repository.rglob("*.*")]

    def download(source, allow_patterns, **_):
        for name in filter_repo_objects(files, allow_patterns=allow_patterns):
            (cache / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(repository / name, cache / name)
        return cache

    monkeypatch.setattr("beamsplit.hub.snapshot_download", download)
    Checkpoint(ModelSettings(name="m", source="org/model")).download()
    assert list(cache.rglob("*.bin")) == [cache / "2" / "pytorch_model.bin"]
