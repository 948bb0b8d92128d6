"""Small checkpoints that transformers alone cannot prompt. They need vLLM, and have no weights."""

import json
import shutil
from importlib.resources import files
from pathlib import Path

from mistral_common.tokens.tokenizers.tekken import Tekkenizer
from transformers import AutoConfig, AutoTokenizer

from tests.support import wrapped_tiktoken
from tests.support.downloads import SMOLLM
from tests.support.templates import real_templates

WORDS, CONTEXT = 4000, 8192
BAR = "\uff5c"
DEEPSEEK_ENDS = [f"<{BAR}{word}\u2581of\u2581sentence{BAR}>" for word in ("begin", "end")]
DEEPSEEK_MARKERS = [
    f"<{BAR}User{BAR}>",
    f"<{BAR}Assistant{BAR}>",
    "<think>",
    "</think>",
    f"{BAR}DSML{BAR}",
]
QWEN_MARKERS = ["<tool_call>", "</tool_call>", "<think>", "</think>"]


def read_tekken():
    tekken = json.loads((files("mistral_common") / "data/tekken_240911.json").read_bytes())
    return tekken | {"vocab": tekken["vocab"][:WORDS]}


def write_config(folder, vocab_size, eos_token_id, **keys):
    ids = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": eos_token_id}
    sizes = {"vocab_size": vocab_size, "max_position_embeddings": CONTEXT}
    config = AutoConfig.from_pretrained(SMOLLM).to_diff_dict() | ids | sizes | keys
    (folder / "config.json").write_text(json.dumps(config))


def save_deepseek(folder, architecture, model_type):
    """It has DeepSeek's markers and, like DeepSeek's own, no chat template."""
    ends = dict(zip(("bos_token", "eos_token"), DEEPSEEK_ENDS, strict=True))
    tokenizer = AutoTokenizer.from_pretrained(SMOLLM, **ends, model_max_length=CONTEXT)
    tokenizer.add_tokens(DEEPSEEK_MARKERS)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder)
    names = {"architectures": [architecture], "model_type": model_type}
    write_config(folder, len(tokenizer), tokenizer.eos_token_id, **names)


def save_tiktoken(folder):
    lines = (f"{word['token_bytes']} {word['rank']}\n" for word in read_tekken()["vocab"])
    (folder / "tiktoken.model").write_text("".join(lines))
    shutil.copy(wrapped_tiktoken.__file__, folder)
    added = enumerate(["<|im_start|>", "<|im_end|>", *QWEN_MARKERS], WORDS)
    stated = {
        "auto_map": {
            "AutoTokenizer": [f"{Path(wrapped_tiktoken.__file__).stem}.WrappedTiktoken", None]
        },
        "tokenizer_class": "WrappedTiktoken",
        "added_tokens_decoder": {n: {"content": t, "special": "|" in t} for n, t in added},
        "eos_token": "<|im_end|>",
        "chat_template": real_templates()["qwen3"],
    }
    (folder / "tokenizer_config.json").write_text(json.dumps(stated))
    # transformers does not know Kimi's model_type, and vLLM does.
    names = {"architectures": ["DeepseekV3ForCausalLM"], "model_type": "kimi_k2"}
    write_config(folder, WORDS + wrapped_tiktoken.RESERVED, WORDS + 1, **names)


def save_mistral(folder):
    """Mistral's own files alone, with the version of its tokenizer that reasons."""
    tekken, controls = read_tekken(), 100
    names = [token["token_str"] for token in Tekkenizer.DEPRECATED_SPECIAL_TOKENS]
    names += ["[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"]
    names += [f"<SPECIAL_{rank}>" for rank in range(len(names), controls)]
    tekken.pop("multimodal", None), tekken.pop("image", None)
    tekken["special_tokens"] = [
        {"rank": rank, "token_str": name, "is_control": True} for rank, name in enumerate(names)
    ]
    tekken["config"] |= {
        "version": "v13",
        "num_vocab_tokens": WORDS,
        "default_vocab_size": WORDS + controls,
        "default_num_special_tokens": controls,
    }
    (folder / "tekken.json").write_text(json.dumps(tekken))
    params = {"dim": 128, "n_layers": 2, "head_dim": 64, "hidden_dim": 256, "n_heads": 2}
    params |= {"n_kv_heads": 2, "norm_eps": 1e-5, "rope_theta": 1e6, "dtype": "float32"}
    params |= {"vocab_size": WORDS + controls, "max_position_embeddings": CONTEXT}
    (folder / "params.json").write_text(json.dumps(params))
    (folder / "consolidated.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")


# How to save each, and the mode in which vLLM renders its prompts.
KINDS = {
    "deepseek-v3.2": (
        lambda f: save_deepseek(f, "DeepseekV32ForCausalLM", "deepseek_v32"),
        "deepseek_v32",
    ),
    "deepseek-v4": (
        lambda f: save_deepseek(f, "DeepseekV4ForCausalLM", "deepseek_v4"),
        "deepseek_v4",
    ),
    "tiktoken": (save_tiktoken, "hf"),
    "mistral": (save_mistral, "mistral"),
}


def pose_as_llama(kind):
    """vLLM's arguments for one of these, whose sizes are a Llama's and not its architecture's."""
    overrides = {"architectures": ["LlamaForCausalLM"]}
    overrides |= {"model_type": "llama"} if "deepseek" in kind else {}
    return {} if kind == "mistral" else {"hf_overrides": overrides}


def configure(kind, folder):
    KINDS[kind][0](folder)
    return {"name": "model", "source": str(folder), "trust_remote_code": kind == "tiktoken"}
