"""Adapters that PEFT made for a real model give the tokens that PEFT gives, on both engines."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields
from itertools import product

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from beamsplit.checkpoints import adapter_config
from tests.slow.retrieval.engines import ENGINES, served
from tests.support.downloads import SMOLLM, downloaded
from tests.tiny import tiny_checkpoint

TOKENS = 12
# The first is long enough to fill a block of either engine's prefix cache.
PROMPTS = [
    f"Lockers: {' '.join(map(str, range(101, 134)))}\n\nThe harbour master had a theory that",
    "Three things to pack for a long walk are",
]
CONFIGS = {
    "attention": LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"]),
    "everywhere": LoraConfig(
        r=20,
        lora_alpha=2,
        target_modules="all-linear",
        use_rslora=True,
        rank_pattern={"o_proj": 4},
        alpha_pattern={"down_proj": 3},
    ),
}


def greedy(model, tokenizer):
    prompts = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS]
    replies = [model.generate(**each, max_new_tokens=TOKENS, do_sample=False) for each in prompts]
    return [
        tokenizer.decode(reply[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
        for prompt, reply in zip(prompts, replies, strict=True)
    ]


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """The adapters' folder, and each model's replies from PEFT."""
    folder, tokenizer = tmp_path_factory.mktemp("adapters"), AutoTokenizer.from_pretrained(SMOLLM)
    base = AutoModelForCausalLM.from_pretrained(downloaded(SMOLLM), dtype="float32")
    replies = {"base": greedy(base, tokenizer)}
    torch.manual_seed(0)
    for name, config in CONFIGS.items():
        model = get_peft_model(base, config)
        for key, weight in model.named_parameters():
            if "lora_B" in key:
                torch.nn.init.normal_(weight, std=0.15)
        model.save_pretrained(folder / name)
        replies[name] = greedy(model, tokenizer)
        base = model.unload()
    for texts in zip(*replies.values(), strict=True):
        assert len(set(texts)) == len(replies), texts
    return folder, replies


@pytest.mark.parametrize("engine", ENGINES)
def test_two_adapters_and_their_base_at_once_give_pefts_tokens(trained, engine):
    folder, expected = trained
    adapters = [{"name": name, "source": str(folder / name)} for name in (*CONFIGS, "missing")]
    model = {"name": "base", "source": SMOLLM, "adapters": adapters}
    with served(engine, [{**model, "engine_args": {"max_model_len": 512}}]) as server:

        def complete(name, prompt):
            reply = server.client.completions.create(
                model=name, prompt=prompt, max_tokens=TOKENS, temperature=0
            )
            assert reply.model == name
            return reply.choices[0].text

        # The cache then holds the base's keys and values for the very prompt that all will send.
        assert complete("base", PROMPTS[0]) == expected["base"][0]
        asked = list(product(expected, PROMPTS))
        for _ in ("cold", "cached"):
            with ThreadPoolExecutor(len(asked)) as pool:
                texts = list(pool.map(complete, *zip(*asked, strict=True)))
            assert texts == [text for own in expected.values() for text in own]
        refused = server.send("/v1/completions", {"model": "missing", "prompt": "Hello"})
        assert (refused.status, refused.error["code"]) == (503, "model_failed")


# vLLM's CPU kernels run Qwen3.5 only in 16 bits, where greedy tokens need not match.
@pytest.mark.parametrize(("engine", "kind"), [("transformers", "qwen3.5"), ("vllm", "qwen3-vl")])
def test_a_vision_models_adapter_that_was_trained_on_its_text_model(tmp_path, engine, kind):
    source = tiny_checkpoint(kind)
    tokenizer = AutoTokenizer.from_pretrained(source)
    base = AutoModelForImageTextToText.from_pretrained(source)
    plain = greedy(base, tokenizer)
    torch.manual_seed(0)
    targets = r".*language_model.*\.(q_proj|v_proj|down_proj)"
    patterns = {"rank_pattern": {"1.self_attn.v_proj": 2}, "use_rslora": True}
    config = LoraConfig(target_modules=targets, init_lora_weights=False, **patterns)
    model = get_peft_model(base, config)
    model.save_pretrained(tmp_path, safe_serialization=False)
    weights = torch.load(file := tmp_path / "adapter_model.bin")
    torch.save({key.replace(".language_model", ""): weights[key] for key in weights}, file)
    settings = {"name": "base", "source": str(source), "engine_args": {"max_model_len": 512}}
    settings["adapters"] = [{"name": "mine", "source": str(tmp_path)}]
    settings["media"] = {"max_images": 0, "max_videos": 0}
    with served(engine, [settings]) as server:
        ask = {"model": "mine", "prompt": PROMPTS, "max_tokens": TOKENS, "temperature": 0}
        texts = [choice.text for choice in server.client.completions.create(**ask).choices]
    assert texts == greedy(model, tokenizer) != plain


def test_every_key_of_pefts_config_is_honoured_refused_or_of_no_effect():
    sorted_keys = {*adapter_config.HONOURED, *adapter_config.VARIANTS, *adapter_config.NO_EFFECT}
    assert {field.name for field in fields(LoraConfig)} == sorted_keys
