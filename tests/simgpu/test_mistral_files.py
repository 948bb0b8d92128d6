"""Mistral's folders hold each file in two formats, and vLLM installs the library for its own."""

import json
import shutil
from dataclasses import fields
from importlib.resources import files

import pytest
from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from transformers import CLIPImageProcessor, LlavaProcessor, MistralConfig, TokenizersBackend
from transformers.integrations.mistral import convert_tekken_tokenizer
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.tokenizers.registry import resolve_tokenizer_args
from vllm.transformers_utils.config import get_config

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.vllm.arguments import build_engine_arguments
from beamsplit.settings import ModelSettings
from tests.inprocess import serving
from tests.scripted import say, scripted_model
from tests.support.templates import real_templates

TEKKEN = files("mistral_common") / "data" / "tekken_240911.json"
PARAMS = {"dim": 128, "n_layers": 2, "head_dim": 64, "hidden_dim": 256, "n_heads": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Laid out as on the hub, with empty files for the weights."""
    folder = tmp_path_factory.mktemp("mistral")
    tokenizer = convert_tekken_tokenizer(str(TEKKEN), real_templates()["mistral"])
    LlavaProcessor(CLIPImageProcessor(), tokenizer, image_token="[IMG]").save_pretrained(folder)
    MistralConfig(vocab_size=131072, architectures=["MistralForCausalLM"]).save_pretrained(folder)
    shutil.copy(TEKKEN, folder / "tekken.json")
    (folder / "params.json").write_text(json.dumps(PARAMS))
    for name in ("model.safetensors", "consolidated.safetensors"):
        (folder / name).touch()
    return folder


def test_a_folder_with_tekken_json_answers_a_chat(folder):
    with serving({"models": [scripted_model(source=str(folder))]}) as server:
        answer = server.chat(messages=say("Bonjour"))
        assert answer.status == 200, answer.text
        ids = server.backend.generations[0].token_ids
    assert answer.json["choices"][0]["message"]["content"] == "Bonjour"
    mistrals = Tekkenizer.from_file(TEKKEN)
    text = mistrals.encode(" SAY(Bonjour)END ", bos=False, eos=False)
    assert list(ids[2:]) == [*map(mistrals.get_special_token, ["[INST]"]), *text, ids[-1]]
    assert ids[-1] == mistrals.get_special_token("[/INST]")


def test_the_processor_has_the_standard_tokenizer_too(folder):
    processor = Checkpoint(ModelSettings(name="m", source=str(folder))).processor
    assert isinstance(processor.tokenizer, TokenizersBackend)


def test_vllm_reads_the_files_that_the_prompt_was_built_from(folder):
    checkpoint = Checkpoint(ModelSettings(name="m", source=str(folder)))
    known = [field.name for field in fields(AsyncEngineArgs)]
    args = AsyncEngineArgs(**build_engine_arguments(checkpoint, known))
    assert resolve_tokenizer_args(args.tokenizer, tokenizer_mode=args.tokenizer_mode)[0] == "hf"
    config = get_config(args.model, trust_remote_code=False, config_format=args.config_format)
    assert config.hidden_size == checkpoint.model_config.hidden_size != PARAMS["dim"]
    assert args.load_format == "hf"
