"""What is read from a checkpoint's files about its task, and what `beamsplit check` says of it."""

import pytest
from tokenizers import Tokenizer, models, processors
from transformers import PreTrainedTokenizerFast

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.vllm.arguments import build_engine_arguments
from beamsplit.errors import ConfigError
from beamsplit.prompts.passages import PassageTokenizer
from beamsplit.settings import ModelSettings, parse_settings
from deployments.transport.slots import ENGINE_CHOOSES
from graphs.app import choose_replica_class
from graphs.dialects import describe
from tests.support.tiny_retrieval import MODULES, tiny_embedder, tiny_reranker, write_json


def model(folder, **settings):
    return ModelSettings(name="m", source=str(folder), **settings)


@pytest.mark.parametrize(
    ("architecture", "task"),
    [
        ("LlamaForCausalLM", "generate"),
        ("ChatGLMModel", "generate"),
        ("GPT2LMHeadModel", "generate"),
        ("XLMRobertaModel", "embed"),
        ("BertForMaskedLM", "embed"),
        ("ModernBertForSequenceClassification", "rerank"),
    ],
)
def test_the_task_follows_from_the_architecture_unless_it_is_stated(tmp_path, architecture, task):
    write_json(tmp_path / "config.json", {"architectures": [architecture]})
    assert Checkpoint(model(tmp_path)).task == task
    assert Checkpoint(model(tmp_path, task="embed")).task == "embed"


def test_a_decoder_embeds_by_its_last_token_if_it_has_modules_or_is_told_to(tmp_path):
    write_json(tmp_path / "config.json", {"architectures": ["Qwen3ForCausalLM"]})
    assert Checkpoint(model(tmp_path, task="embed")).pooling.modes == ("lasttoken",)
    write_json(tmp_path / "modules.json", [])
    assert Checkpoint(model(tmp_path)).task == "embed"


def test_check_shows_how_a_model_pools(tmp_path):
    folder = tiny_embedder(tmp_path, pooling={"pooling_mode": "cls"}, prompts={"query": "q: "})
    assert [" ".join(line.split()) for line in describe(model(folder))] == [
        "m: task embed, up to 32 tokens",
        "vectors 32 wide, normalised",
        "pooling cls",
        "inputs text",
        "prompts query",
    ]


def test_it_takes_a_share_of_a_gpu_and_enough_calls_to_batch(tmp_path):
    embedder = model(tiny_embedder(tmp_path), resources={"gpus": 0.25})
    replica = choose_replica_class(embedder, Checkpoint(embedder))
    options = replica.options(parse_settings({"models": [embedder]}), embedder)
    assert options["ray_actor_options"]["num_gpus"] == 0.25
    assert options["max_ongoing_requests"] == ENGINE_CHOOSES
    assert replica.choose_capacity(model(tmp_path, engine="transformers")) == 64
    arguments = build_engine_arguments(Checkpoint(embedder), [])
    assert (arguments["gpu_memory_utilization"], arguments["runner"]) == (0.225, "pooling")


def test_what_cannot_be_served_correctly_is_refused(tmp_path):
    def refusal(folder, **settings):
        with pytest.raises(ConfigError) as caught:
            list(describe(model(folder, **settings)))
            build_engine_arguments(Checkpoint(model(folder, **settings)), [])
        return str(caught.value)

    assert "has 3 labels" in refusal(tiny_reranker(tmp_path / "a", num_labels=3))
    sparse = tiny_embedder(tmp_path / "b", modules={**MODULES, "SparseAutoEncoder": "3"})
    assert "lists Transformer, Pooling, Normalize, SparseAutoEncoder" in refusal(sparse)
    folder = tiny_embedder(tmp_path / "c", pooling={"pooling_mode_max_tokens": True})
    assert "pools by max, which vLLM cannot" in refusal(folder)
    assert "only 64 positions" in refusal(folder, engine_args={"max_model_len": 65})
    assert "engine 'tgi' cannot do" in refusal(folder, engine="tgi")
    assert "another kind of head" in refusal(folder, task="rerank")


def test_a_unigram_vocabulary_cannot_reach_a_special_token_through_its_pieces(tmp_path):
    pieces = [("<unk>", 0), ("</s>", 0), *((letter, -9) for letter in "a</s>")]
    backend = Tokenizer(models.Unigram(pieces, unk_id=0))
    backend.post_processor = processors.TemplateProcessing("$A </s>", None, [("</s>", 1)])
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", eos_token="</s>"
    )
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    settings = model(tiny_embedder(tmp_path / "model"), tokenizer=str(tmp_path / "tokenizer"))
    assert PassageTokenizer(Checkpoint(settings)).encode("a</s>?") == (2, 3, 4, 5, 6, 0)
