"""LoRA adapters on a tiny model. The oracle is the model with the adapter merged into it."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.adapters import WEIGHTS, Adapters
from beamsplit.engines.protocol import load_engine
from beamsplit.engines.vllm.lora.files import find_folder
from beamsplit.errors import ConfigError, ReplicaLost
from beamsplit.generation import Generation, Sampling
from beamsplit.scheduling.prefixes import split_into_blocks
from beamsplit.settings import AdapterSettings, ModelSettings, parse_settings
from deployments.cluster.versions import hash_interface, hash_versions
from graphs.cli import main
from graphs.preflight import find_unfit_adapters
from tests.inprocess import LocalBackend, serving
from tests.servers import write_config
from tests.support.tiny_retrieval import ALPHA, on_transformers, write_adapter
from tests.tiny import tiny_checkpoint

PROMPT = "The harbour master kept a list of every boat that came in. " * 4
TOKENS = 12
LAYERS = {
    "north": ["model.layers.0.self_attn.k_proj", "model.layers.0.self_attn.v_proj"],
    "south": ["model.layers.0.self_attn.v_proj", "model.layers.1.mlp.down_proj"],
}
SQUARE = {"model.layers.0.self_attn.q_proj": (128, 128)}


class LosingBackend(LocalBackend):
    """Loses the replica of a stream after its third token."""

    async def generate(self, model, generation, *, stream, **options):
        sent = 0
        async with aclosing(
            super().generate(model, generation, stream=stream, **options)
        ) as deltas:
            async for delta in deltas:
                yield delta
                if stream and (sent := sent + 1) == 3 and not generation.progress.token_ids:
                    raise ReplicaLost("Lost.")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """The server, and the reply that each of its models should give."""
    source, folder = tiny_checkpoint("text"), tmp_path_factory.mktemp("adapters")
    tokenizer, expected = AutoTokenizer.from_pretrained(source), {}
    prompt = tokenizer(PROMPT, return_tensors="pt")
    torch.manual_seed(0)
    for name, layers in {"base": [], **LAYERS}.items():
        model = AutoModelForCausalLM.from_pretrained(source)
        shapes = {layer: model.get_submodule(layer).weight.shape for layer in layers}
        for layer, change in write_adapter(folder / name, shapes).items():
            model.get_submodule(layer).weight.data += change
        reply = model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)
        expected[name] = tokenizer.decode(reply[0, -TOKENS:])
    assert len(set(expected.values())) == 3
    write_adapter(folder / "wide", dict.fromkeys(SQUARE, (256, 256)))
    adapters = [{"name": name, "source": str(folder / name)} for name in ("wide", *LAYERS)]
    args = {"models": [on_transformers("base", source, adapters=adapters)]}
    with serving(args, LosingBackend) as server:
        yield server, expected


def complete(server, model, **fields):
    ask = {"prompt": PROMPT, "max_tokens": TOKENS, "temperature": 0, **fields}
    return server.client.completions.create(model=model, **ask)


def test_adapters_share_passes_but_never_each_others_cache(served):
    server, expected = served
    for name, text in expected.items():
        reply = complete(server, name)
        assert (reply.model, reply.choices[0].text) == (name, text)
        assert reply.usage.prompt_tokens_details.cached_tokens == 0
    names = [*expected] * 2
    with ThreadPoolExecutor(len(names)) as pool:
        replies = list(pool.map(lambda name: complete(server, name), names))
    assert [reply.choices[0].text for reply in replies] == [expected[name] for name in names]
    assert all(reply.usage.prompt_tokens_details.cached_tokens for reply in replies)
    assert list(server.backend.engines) == ["base"]


def test_a_resumed_stream_keeps_its_adapter(served):
    server, expected = served
    chunks = list(complete(server, "south", stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected["south"]
    assert len(server.backend.generations[-1].progress.token_ids) == 3


def test_one_that_does_not_fit_is_named_and_stops_nothing_else(served):
    server, _ = served
    answer = server.send("/v1/completions", {"model": "wide", "prompt": "Hello"})
    assert (answer.status, answer.error["code"]) == (503, "model_failed")
    assert "'wide'" in answer.text and "(4, 256)" in answer.text and "(4, 128)" in answer.text
    states = server.states()
    assert [name for name in states if states[name]["state"] == "ready"] == ["base", *LAYERS]
    assert (states["wide"]["state"], states["wide"]["detail"]) == (
        "failed",
        answer.error["message"],
    )


def test_adapters_are_listed_as_models_but_auto_takes_the_base(served):
    server, _ = served
    cards = {card["id"]: card["parent"] for card in server.send("/v1/models").json["data"]}
    assert cards == {"base": None, "wide": "base", "north": "base", "south": "base"}
    assert server.send("/v1/models/north").json["root"].endswith("north")
    assert complete(server, "auto").model == "base"
    assert (
        "Model 'north' generates"
        in server.send("/v1/embeddings", {"model": "north", "input": "a"}).text
    )


async def test_a_running_engine_takes_new_adapters_and_drops_old_ones(served):
    server, expected = served
    north, south = server.settings.models[0].adapters[1:]
    checkpoint = Checkpoint(server.settings.models[0].model_copy(update={"adapters": ()}))
    engine, ids = load_engine(checkpoint), tuple(checkpoint.tokenizer.encode(PROMPT))

    def start(adapter):
        return engine.generate(
            Generation("", ids, Sampling(TOKENS, temperature=0), adapter=adapter)
        )

    async def read(deltas):
        return "".join([delta.text async for delta in deltas])

    assert await engine.adapters.keep([north]) == {}
    first = await anext(running := start(north))
    # The same name now stands for other weights, whose replies must share no cache with the old.
    renamed = south.model_copy(update={"name": "north"})
    faults = await engine.adapters.keep([renamed, server.settings.models[0].adapters[0]])
    assert list(faults) == ["wide"]
    assert first.text + await read(running) == expected["north"]
    assert await read(start(renamed)) == expected["south"]
    assert await read(start(None)) == expected["base"]
    assert await read(start(north)) == expected["north"]


@pytest.mark.parametrize(
    ("model", "restarts"),
    [
        ({"engine": "transformers"}, False),
        ({"engine_args": {"enable_lora": True}}, False),
        ({"adapters": [{"name": "old", "source": "a/old"}]}, False),
        ({}, True),
    ],
)
def test_only_a_vllm_that_started_without_lora_restarts_for_an_adapter(model, restarts):
    before = {"name": "base", "source": "a/b"} | model
    after = before | {"adapters": [{"name": "new", "source": "a/new"}]}
    old, new = (parse_settings({"models": [each]}) for each in (before, after))
    assert (hash_versions(old)["base"] != hash_versions(new)["base"]) == restarts
    assert (hash_interface(old.models[0]) != hash_interface(new.models[0])) == restarts


def test_the_router_keeps_adapters_prefixes_apart():
    adapters = [None, *(AdapterSettings(name=name, source="a/b") for name in "ab")]
    prompts = (Generation("", (1,) * 600, Sampling(1), adapter=each) for each in adapters)
    assert len({key for prompt in prompts for key in split_into_blocks(prompt)}) == 6


@pytest.mark.parametrize(
    ("shapes", "config", "says"),
    [
        ({"model.layers.7.self_attn.q_proj": (128, 128)}, {}, "adapts model.layers.7"),
        ({"lm_head": (128, 128)}, {}, "adapts lm_head"),
        (SQUARE, {"r": 8}, "needs (8, 128)"),
        (SQUARE, {"use_dora": True}, "use_dora"),
        (SQUARE, {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
        (SQUARE, {"init_lora_weights": "astra"}, "init_lora_weights"),
        (SQUARE, {"kasa_config": {"beta": 1}}, "kasa_config"),
        (SQUARE | {"layers.0.self_attn.q_proj": (128, 128)}, {}, "twice"),
        (SQUARE, {"peft_type": "IA3"}, "IA3"),
        ({}, {}, "is empty"),
    ],
)
def test_check_names_an_adapter_that_cannot_be_served(tmp_path, shapes, config, says):
    write_adapter(tmp_path, shapes, **config)
    adapters = [{"name": "mine", "source": str(tmp_path)}]
    model = on_transformers("base", tiny_checkpoint("text"), adapters=adapters)
    (mistake,) = find_unfit_adapters(parse_settings({"models": [model]}))
    assert "Adapter 'mine'" in mistake and says in mistake


def test_vllm_is_given_no_adapter_that_it_would_apply_only_in_part(tmp_path):
    def faults(engine, layer):
        write_adapter(tmp_path, {layer: (128, 128)})
        adapters = [{"name": "mine", "source": str(tmp_path)}]
        source = str(tiny_checkpoint("llava"))
        model = ModelSettings(name="base", source=source, engine=engine, adapters=adapters)
        return list(Adapters(Checkpoint(model)).faults)

    assert faults("vllm", "model.language_model.layers.0.self_attn.q_proj") == []
    assert faults("transformers", "model.multi_modal_projector.linear_2") == []
    assert faults("vllm", "model.multi_modal_projector.linear_2") == ["mine"]


@pytest.mark.parametrize(
    ("settings", "says"),
    [
        ({"adapters": [{"name": "base", "source": "a/b"}]}, "used twice"),
        ({"adapters": [{"name": "a", "source": "a/b"}], "engine": "tgi"}, "takes no adapters"),
    ],
)
def test_a_config_with_a_wrong_adapter_is_refused(settings, says):
    with pytest.raises(ConfigError, match=says):
        parse_settings({"models": [{"name": "base", "source": "a/b", **settings}]})


LANGUAGE = "layers.1.self_attn.q_proj"
TOWER = "encoder.layers.0.mlp.fc1"


@pytest.mark.parametrize(
    ("kind", "saved", "layer"),
    [
        ("qwen3.5", f"model.{LANGUAGE}", f"model.language_model.{LANGUAGE}"),
        ("qwen2-vl", f"model.{LANGUAGE}", f"model.language_model.{LANGUAGE}"),
        ("qwen2-vl", "visual.blocks.0.attn.proj", "model.visual.blocks.0.attn.proj"),
        ("gemma3", f"language_model.model.{LANGUAGE}", f"model.language_model.{LANGUAGE}"),
        ("llava", f"vision_tower.vision_model.{TOWER}", f"model.vision_tower.{TOWER}"),
        ("llama4", f"model.{LANGUAGE}", f"language_model.model.{LANGUAGE}"),
        ("text", f"model.language_model.{LANGUAGE}", f"model.{LANGUAGE}"),
        ("text", f"_orig_mod.model.{LANGUAGE}", f"model.{LANGUAGE}"),
    ],
)
def test_an_adapter_fits_under_any_naming_of_its_layers(tmp_path, kind, saved, layer):
    source = tiny_checkpoint(kind)
    loader = AutoModelForCausalLM if kind == "text" else AutoModelForImageTextToText
    weight = loader.from_pretrained(source).get_submodule(layer).weight
    patterns = {"alpha_pattern": {re.escape(saved): 3 * ALPHA}}
    change = write_adapter(tmp_path / "saved", {saved: weight.shape}, **patterns)[saved]

    def read(folder):
        model = on_transformers("base", source, adapters=[{"name": "a", "source": str(folder)}])
        return Adapters(Checkpoint(ModelSettings(**model))).usable["a"]

    # vLLM is given a copy under the model's own names, which must be the same adapter.
    copy = read(find_folder(read(tmp_path / "saved"), tmp_path / "copy"))
    assert copy.layers == {layer: layer}
    assert find_folder(copy, tmp_path / "unused") == tmp_path / "copy"
    for adapter in (read(tmp_path / "saved"), copy):
        down, up = adapter.read_matrices()[layer]
        torch.testing.assert_close(up @ down, 3 * change)


def test_a_qwen3_5_adapter_trained_as_a_text_model_is_served_even_from_a_pickle(tmp_path):
    source, layer = tiny_checkpoint("qwen3.5"), f"model.{LANGUAGE}"
    tokenizer, model = (c.from_pretrained(source) for c in (AutoTokenizer, AutoModelForCausalLM))

    def greedy():
        prompt = tokenizer(PROMPT, return_tensors="pt")
        reply = model.generate(**prompt, max_new_tokens=TOKENS, do_sample=False)
        return tokenizer.decode(reply[0, -TOKENS:])

    plain, weight = greedy(), model.get_submodule(layer).weight
    weight.data += write_adapter(tmp_path, {layer: weight.shape})[layer]
    torch.save(load_file(tmp_path / WEIGHTS), tmp_path / "adapter_model.bin")
    (tmp_path / WEIGHTS).unlink()
    adapters = [{"name": "mine", "source": str(tmp_path)}]
    with serving({"models": [on_transformers("base", source, adapters=adapters)]}) as server:
        assert complete(server, "mine").choices[0].text == greedy() != plain


def test_what_an_adapters_files_ask_for_in_vain_is_named(tmp_path, capsys):
    folder = tmp_path / "adapter"
    write_adapter(
        folder, SQUARE, base_model_name_or_path="org/other", use_newer=True, revision=None
    )
    (folder / "chat_template.jinja").write_text("{{ messages }}")
    (folder / "generation_config.json").write_text("{}")
    adapters = [{"name": "mine", "source": str(folder)}]
    model = on_transformers("base", tiny_checkpoint("text"), adapters=adapters)
    main(["check", "--config", str(write_config(tmp_path, {"models": [model]}))])
    notes = [line for line in "".join(capsys.readouterr()).splitlines() if "'mine'" in line]
    named = ("use_newer", "'org/other'", "chat template", "generation_config.json")
    assert len(notes) == len(named)
    assert all(word in note for word, note in zip(named, notes, strict=True))
