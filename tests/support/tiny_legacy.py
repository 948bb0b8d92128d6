"""Tiny checkpoints in the old servers' formats. They share no table with the converters."""

import json

import torch
from safetensors.torch import load_file, save_file
from tokenizers.processors import TemplateProcessing
from transformers import (
    AutoTokenizer,
    CLIPConfig,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Qwen2Config,
    Qwen2ForCausalLM,
)

from tests.tiny import TOKENIZER, tiny_checkpoint

BOS, CALL = "<|begin_of_text|>", "<|reserved_special_token_249|>"
IMAGE = "<|reserved_special_token_250|>"
LLAMA_TOKENS = ["<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>", CALL, IMAGE]
LANGUAGE = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 8192,
    "initializer_range": 0.2,
}


def llama3_tokenizer(version):
    """It adds a BOS, and its EOS is not its end of turn."""
    backend = AutoTokenizer.from_pretrained(TOKENIZER).backend_tokenizer
    backend.add_special_tokens([BOS, *LLAMA_TOKENS])
    backend.post_processor = TemplateProcessing(
        single=f"{BOS} $A", special_tokens=[(BOS, backend.token_to_id(BOS))]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=BOS,
        eos_token="<|endoftext|>",
        chat_template=f"{{# version={version} #}}",
    )


def functionary(folder):
    tokenizer = llama3_tokenizer("v2.llama3")
    ends = {"bos_token_id": tokenizer.bos_token_id, "eos_token_id": tokenizer.eos_token_id}
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=len(tokenizer), **LANGUAGE, **ends))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def original_llava(folder, twin="llava-next", functionary=False, **changes):
    """`tiny_checkpoint(twin)`, as LLaVA's own code would have saved it, in three shards.

    Functionary's holds its tower and its placeholder. The plain one has neither, and is pickled.
    """
    config = json.loads((tiny_checkpoint(twin) / "config.json").read_text())
    weights = load_file(tiny_checkpoint(twin) / "model.safetensors")
    tower = folder.with_name(f"{folder.name}-clip")
    CLIPConfig(vision_config=config["vision_config"]).save_pretrained(tower)
    images = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 336, "crop_size": 336}
    (tower / "preprocessor_config.json").write_text(json.dumps(images))
    if functionary:
        tokenizer, rows = llama3_tokenizer("v3.llava_llama"), config["text_config"]["vocab_size"]
    else:
        tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
        tokenizer.chat_template, rows = None, len(tokenizer)
        clip = {n[13:]: weights.pop(n) for n in list(weights) if n.startswith("vision_tower.")}
        torch.save(clip | {"logit_scale": torch.ones(1)}, tower / "pytorch_model.bin")
    tokenizer.save_pretrained(folder)

    flat = config["text_config"] | {
        "architectures": ["LlavaLlamaForCausalLM"],
        "model_type": "llava_llama" if functionary else "llava",
        "vocab_size": rows,
        "torch_dtype": "float32",
        "mm_vision_tower": str(tower),
        "mm_projector_type": "mlp2x_gelu",
        "mm_vision_select_layer": -2,
    }
    flat["rope_theta"] = flat.pop("rope_parameters")["rope_theta"]
    if twin == "llava-next":
        flat |= {"image_aspect_ratio": "anyres", "mm_patch_merge_type": "spatial_unpad"}
        flat["image_grid_pinpoints"] = [grid[::-1] for grid in config["image_grid_pinpoints"]]
    (folder / "config.json").write_text(json.dumps(flat | changes))

    original = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
    for name, tensor in weights.items():
        is_table = "embed_tokens" in name or "lm_head" in name
        original[_original_name(name)] = tensor[:rows].clone() if is_table else tensor
    for number in range(3):
        shard = dict(list(original.items())[number::3])
        if functionary:
            save_file(shard, folder / f"model-0000{number + 1}-of-00003.safetensors")
        else:
            torch.save(shard, folder / f"pytorch_model-0000{number + 1}-of-00003.bin")
    return folder


def _original_name(name):
    for new, old in {
        "language_model.": "",
        "vision_tower.": "model.vision_tower.vision_tower.",
        "multi_modal_projector.linear_1.": "model.mm_projector.0.",
        "multi_modal_projector.linear_2.": "model.mm_projector.2.",
        "image_newline": "model.image_newline",
    }.items():
        if name.startswith(new):
            return old + name.removeprefix(new)
    raise AssertionError(name)


def namo(folder, **changes):
    tokenizer = AutoTokenizer.from_pretrained(TOKENIZER)
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    text = Qwen2Config(vocab_size=len(tokenizer), tie_word_embeddings=True, **LANGUAGE)
    llm = Qwen2ForCausalLM(text).model
    weights = {f"namo.llm.{name}": tensor for name, tensor in llm.state_dict().items()}
    weights |= {name: 0.2 * torch.randn(shape) for name, shape in _namo_shapes(32, 48, 64).items()}
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    vision |= {"model_type": "aimv2", "num_hidden_layers": 3, "patch_size": 14}
    config = {
        "architectures": ["NamoForCausalLM"],
        "model_type": "namo",
        "text_config": text.to_diff_dict() | {"rope_theta": 10000.0},
        "vision_config": vision | {"_name_or_path": "checkpoints/aimv2-large-patch14-native"},
        "conn_ve_llm_type": "pixelshuffle_2x",
        "vision_feature_layer": -2,
        "vision_feature_select_strategy": "same",
        "image_token_index": -200,
        "longest_edge": 714,
        "torch_dtype": "float32",
    }
    del config["text_config"]["rope_parameters"]
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def _namo_shapes(width, inner, text):
    tower, connector = "namo.ve.vision_tower.", "namo.conn_ve_llm.layers.linear_proj."
    block = {
        "attn.qkv": (3 * width, width),
        "attn.proj": (width, width),
        "mlp.fc1": (inner, width),
        "mlp.fc3": (inner, width),
        "mlp.fc2": (width, inner),
        "norm_1": (width,),
        "norm_2": (width,),
    }
    return {
        f"{tower}preprocessor.patchifier.proj.weight": (width, 3, 14, 14),
        f"{tower}preprocessor.patchifier.proj.bias": (width,),
        f"{tower}preprocessor.patchifier.norm.weight": (width,),
        **{f"{tower}trunk.blocks.{n}.{k}.weight": v for n in range(3) for k, v in block.items()},
        f"{tower}trunk.post_trunk_norm.weight": (width,),
        f"{connector}linear_proj.weight": (text, 4 * width),
        f"{connector}norm1.weight": (text,),
        f"{connector}norm1.bias": (text,),
        f"{connector}gate_proj.weight": (4 * width, text),
        f"{connector}dense_h_to_4h.weight": (4 * width, text),
        f"{connector}dense_4h_to_h.weight": (text, 4 * width),
    }
