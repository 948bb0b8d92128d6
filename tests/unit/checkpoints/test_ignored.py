"""What a checkpoint's files or a model's settings ask for is done, or is named as ignored."""

import shutil

import pytest
from transformers import GenerationConfig

from beamsplit.checkpoint import Checkpoint
from beamsplit.checkpoints.sampling import read_defaults
from beamsplit.engines.vllm.checks import mistakes
from beamsplit.errors import ConfigError
from beamsplit.families import TEXT
from beamsplit.pipeline.models import load_model
from beamsplit.settings import ModelSettings
from graphs.dialects import describe
from tests.support.templates import real_templates, save_byte_model
from tests.support.tiny_retrieval import MODULES, tiny_embedder, update_json, write_json

GENERATION, TOKENIZER = "generation_config.json", "tokenizer_config.json"
MODEL, INPUTS = "config_sentence_transformers.json", "sentence_bert_config.json"


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sources")
    save_byte_model(folder / "chat", real_templates()["qwen3"])
    tiny_embedder(folder / "embed")
    return folder


@pytest.fixture
def changed(sources, tmp_path):
    def settings_of(kind, file=None, keys=(), **settings):
        shutil.copytree(sources / kind, tmp_path, dirs_exist_ok=True)
        if file:
            update_json(tmp_path / file, **keys)
        return ModelSettings(name="m", source=str(tmp_path), **settings)

    return settings_of


def notes(model):
    return [line.split(None, 1)[1] for line in describe(model) if line.startswith("  note")]


@pytest.mark.parametrize("kind", ["chat", "embed"])
def test_a_plain_checkpoint_has_no_notes(changed, kind):
    assert notes(changed(kind, GENERATION, GenerationConfig(num_beams=1).to_dict())) == []


@pytest.mark.parametrize(
    ("kind", "file", "keys", "says"),
    [
        ("chat", GENERATION, {"num_beams": 4}, "num_beams to 4"),
        ("chat", GENERATION, {"no_repeat_ngram_size": 3}, "no_repeat_ngram_size"),
        ("chat", GENERATION, {"forced_eos_token_id": 0}, "forced_eos_token_id"),
        ("chat", GENERATION, {"a_newer_key": True}, "a_newer_key"),
        ("chat", GENERATION, {"top_p": "high"}, "not valid"),
        ("chat", GENERATION, {"sequence_bias": [[[1, 2], 3.0]]}, "only single tokens"),
        ("chat", GENERATION, {"suppress_tokens": [10**6]}, "tokens end at"),
        ("chat", "config.json", {"num_beams": 4}, "num_beams"),
        ("chat", "config.json", {"auto_map": {"AutoModel": "a.B"}}, "trust_remote_code"),
        ("chat", TOKENIZER, {"add_eos_token": True}, "stay open"),
        ("chat", TOKENIZER, {"model_max_length": 2048}, "the context is 65,536"),
        ("chat", TOKENIZER, {"do_lower_case": True}, "has no such option"),
        ("chat", TOKENIZER, {"clean_up_tokenization_spaces": True}, "keeps the spaces"),
        ("chat", "adapter_config.json", {"r": 4}, "under `adapters`"),
        ("embed", TOKENIZER, {"add_eos_token": False}, "tokenizer.json adds one"),
        ("embed", MODEL, {"similarity_fn_name": "manhattan"}, "your index"),
        ("embed", MODEL, {"default_prompt_name": "gone"}, "no such prompt"),
        ("embed", MODEL, {"keep_in_fp32_modules": ["a"]}, "keep_in_fp32_modules"),
        ("embed", INPUTS, {"model_args": {"dtype": "float16"}}, "model_kwargs.dtype"),
        ("embed", INPUTS, {"processing_kwargs": {"text": {"padding": "max_length"}}}, "padding"),
        ("embed", INPUTS, {"modality_config": {"audio": {"method": "forward"}}}, "audio"),
        ("embed", "1_Pooling/config.json", {"pooling_mode_median": True}, "pooling_mode_median"),
    ],
)
def test_a_key_that_is_ignored_is_named(changed, caplog, kind, file, keys, says):
    model = changed(kind, file, keys)
    (note,) = notes(model)
    assert file in note and says in note
    load_model(model)
    assert f"Model 'm': {note}" in caplog.messages


@pytest.mark.parametrize(
    ("kind", "settings", "says"),
    [
        ("chat", {"chat_template_kwargs": {"enable_thinkng": False}}, "enable_thinkng"),
        ("embed", {"chat_template_kwargs": {"a": 1}}, "uses no template"),
        ("embed", {"sampling": {"temperature": 0}}, "`sampling`"),
    ],
)
def test_a_setting_that_is_ignored_is_named(changed, kind, settings, says):
    (note,) = notes(changed(kind, **settings))
    assert says in note


def test_every_key_that_changes_transformers_tokens_is_honoured_or_named(tmp_path):
    model, silent = ModelSettings(name="m", source="a/b"), set()
    for key in GenerationConfig().to_dict():
        write_json(tmp_path / GENERATION, {key: False if key == "do_sample" else 2})
        defaults = read_defaults(tmp_path, model, TEXT, 100)
        if not (defaults.fields or defaults.ignored):
            silent.add(key)
    for_speed = "cache compile assist lookup lookbehind ngram_size memory batching chunk mtp specul"
    harmless = [*for_speed.split(), "output_", "return_", "version", "_from_", "renormalize"]
    rest = {key for key in silent if not any(word in key for word in harmless)}
    assert rest == {"bos_token_id", "eos_token_id", "pad_token_id"}
    assert "no_repeat_ngram_size" not in silent


@pytest.mark.parametrize(
    ("kind", "file", "keys", "settings", "says"),
    [
        ("chat", None, {}, {"truncate": True}, "`truncate` is for a model that embeds"),
        ("chat", None, {}, {"sampling": {"stop_token_ids": [10**6]}}, "sampling.stop_token_ids"),
        ("chat", None, {}, {"chat_template_kwargs": {"messages": []}}, "may not set 'messages'"),
        ("embed", INPUTS, {"modality_config": {"text": {"method": "encode"}}}, {}, "from encode"),
        (
            "embed",
            "2_Normalize/config.json",
            {"module_input_name": "token_embeddings"},
            {},
            "reads",
        ),
    ],
)
def test_what_would_give_a_wrong_result_is_refused(changed, kind, file, keys, settings, says):
    with pytest.raises(ConfigError, match=says):
        notes(changed(kind, file, keys, **settings))


def test_a_module_with_code_of_its_own_is_not_taken_for_the_one_of_that_name(changed, tmp_path):
    model, listed = changed("embed"), tmp_path / "modules.json"
    listed.write_text(listed.read_text().replace("sentence_transformers.models.Tr", "custom.Tr"))
    with pytest.raises(ConfigError, match=r"custom\.Transformer"):
        notes(model)


def test_with_no_generation_config_the_end_tokens_are_those_of_the_config(changed):
    assert Checkpoint(changed("chat", "config.json", {"eos_token_id": [7, 9]})).eos_token_ids > {
        7,
        9,
    }


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ({"override_generation_config": {"temperature": 0.6}}, "the model's sampling"),
        ({"generation_config": "vllm"}, "the model's sampling"),
        ({"default_chat_template_kwargs": {"a": 1}}, "the model's chat_template_kwargs"),
        ({"chat_template": "a.jinja"}, "the model's chat_template"),
        ({"pooler_config": {"use_activation": False}}, "how it pools"),
        ({"convert": "embed"}, "the model's task"),
        ({"hf_overrides": {"classifier_from_token": ["no", "yes"]}}, "task: rerank"),
        ({"reasoning_parser": "qwen3"}, "parses reasoning itself"),
        ({"served_model_name": "other"}, "aliases"),
        ({"media_io_kwargs": {"video": {"num_frames": 8}}}, "`media`"),
        ({"structured_outputs_config": {"backend": "xgrammar"}}, "llguidance"),
    ],
)
def test_check_refuses_an_engine_argument_that_the_ingress_would_override(arguments, says):
    (mistake,) = mistakes(ModelSettings(name="m", source="a/b", engine_args=arguments))
    assert f"engine_args.{next(iter(arguments))}" in mistake and says in mistake


def test_check_refuses_a_layer_that_vllm_would_drop(tmp_path):
    tiny_embedder(
        tmp_path, modules={"Transformer": "", "Pooling": MODULES["Pooling"], "Dense": "2"}
    )
    activation = "torch.nn.modules.activation.Mish"
    write_json(tmp_path / "2/config.json", {"out_features": 4, "activation_function": activation})
    (mistake,) = mistakes(ModelSettings(name="m", source=str(tmp_path)))
    assert "layer 2" in mistake and "engine: transformers" in mistake
