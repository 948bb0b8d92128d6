"""Tiny checkpoints of each family: the real classes and processors, with seeded random weights."""

import hashlib
import json
import os
import re
import shutil
import tempfile
from importlib.metadata import version
from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"
POSITIONS = 16384

QWEN_TOKENS = [
    f"<|{name}|>"
    for name in (
        *("object_ref_start", "object_ref_end", "box_start", "box_end", "quad_start", "quad_end"),
        *("vision_start", "vision_end", "vision_pad", "image_pad", "video_pad"),
    )
]

# Like Qwen's own, it skips `video_url` parts and tools, and fails on null content.
QWEN_TEMPLATE = r"""
{%- set seen = namespace(images=0, videos=0) -%}
{%- if messages[0].role != 'system' -%}
  {{- '<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n' -}}
{%- endif -%}
{%- for message in messages -%}
  {{- '<|im_start|>' ~ message.role ~ '\n' -}}
  {%- if message.content is string -%}
    {{- message.content -}}
  {%- else -%}
    {%- for part in message.content -%}
      {%- if part.type == 'image' or 'image' in part or 'image_url' in part -%}
        {%- set seen.images = seen.images + 1 -%}
        {{- 'Picture ' ~ seen.images ~ ': ' if add_vision_id else '' -}}
        {{- '<|vision_start|><|image_pad|><|vision_end|>' -}}
      {%- elif part.type == 'video' or 'video' in part -%}
        {%- set seen.videos = seen.videos + 1 -%}
        {{- 'Video ' ~ seen.videos ~ ': ' if add_vision_id else '' -}}
        {{- '<|vision_start|><|video_pad|><|vision_end|>' -}}
      {%- elif 'text' in part -%}
        {{- part.text -}}
      {%- endif -%}
    {%- endfor -%}
  {%- endif -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' -}}
""".strip()

# Like LLaVA's own, these three render string content as nothing and put images first.
LLAVA_TEMPLATE = r"""
{%- for message in messages -%}
  {{- '' if message.role == 'system' else message.role | upper ~ ': ' -}}
  {%- for part in message.content if part.type == 'image' -%}{{- '<image>\n' -}}{%- endfor -%}
  {%- for part in message.content if part.type == 'text' -%}{{- part.text ~ ' ' -}}{%- endfor -%}
{%- endfor -%}
{{- 'ASSISTANT:' if add_generation_prompt else '' -}}
""".strip()

LLAVA_NEXT_TEMPLATE = r"""
{%- for message in messages -%}
  {{- {'system': '<<SYS>>\n', 'user': '[INST] ', 'assistant': ' '}[message.role] -}}
  {%- for part in message.content if part.type == 'image' -%}{{- '<image>\n' -}}{%- endfor -%}
  {%- for part in message.content if part.type == 'text' -%}{{- part.text -}}{%- endfor -%}
  {{- {'system': '\n<</SYS>>\n\n', 'user': ' [/INST]', 'assistant': eos_token}[message.role] -}}
{%- endfor -%}
""".strip()

ONEVISION_TEMPLATE = r"""
{%- for message in messages -%}
  {{- '<|im_start|>' ~ message.role ~ '\n' -}}
  {%- for part in message.content if part.type == 'image' -%}{{- '<image>\n' -}}{%- endfor -%}
  {%- for part in message.content if part.type == 'video' -%}{{- '<video>\n' -}}{%- endfor -%}
  {%- for part in message.content if part.type == 'text' -%}{{- part.text -}}{%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' -}}
""".strip()

TOWER = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 1,
    "patch_size": 14,
}
CLIP_SIZES = {"size": {"shortest_edge": 336}, "crop_size": {"height": 336, "width": 336}}
CLIP_FEATURES = {
    "patch_size": 14,
    "num_additional_image_tokens": 1,
    "vision_feature_select_strategy": "default",
}


def tiny_checkpoint(kind):
    """A checkpoint from here or from tiny_vision.py, built on first use. Do not write to it."""
    recipe = Path(__file__).read_bytes() + version("transformers").encode()
    if kind not in KINDS:
        recipe += Path(__file__).parent.joinpath("support/tiny_vision.py").read_bytes()
    cache = Path(tempfile.gettempdir()) / f"beamsplit-tiny-{os.getuid()}"
    folder = cache / hashlib.sha256(recipe).hexdigest()[:12] / kind
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        draft = Path(tempfile.mkdtemp(dir=folder.parent))
        try:
            _build(kind, draft)
            draft.rename(folder)
        except OSError:
            if not folder.exists():  # Otherwise another process finished first.
                raise
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return folder


def _build(kind, folder):
    import torch

    from tests.support.tiny_vision import RECIPES

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model, processor = (_RECIPES | RECIPES)[kind]()
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    if kind.startswith("llava") or kind == "gemma3":
        _name_tower_as_the_hub_does(folder / "model.safetensors")
    if kind.startswith("llava"):
        # Tokenizers read the .jinja file too; only processors read the .json one.
        (folder / "chat_template.jinja").unlink()
        template = {"chat_template": processor.chat_template}
        (folder / "chat_template.json").write_text(json.dumps(template))


def _name_tower_as_the_hub_does(path):
    from safetensors.torch import load, save_file

    def hub_name(name):
        return re.sub(r"^vision_tower\.(vision_model\.)?", "vision_tower.vision_model.", name)

    weights = {hub_name(name): tensor for name, tensor in load(path.read_bytes()).items()}
    save_file(weights, path, metadata={"format": "pt"})


def tokenizer_with(*special_tokens, adds_bos=False):
    from tokenizers.processors import TemplateProcessing
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    smol = AutoTokenizer.from_pretrained(TOKENIZER)
    if not special_tokens:
        return smol
    backend = smol.backend_tokenizer
    if adds_bos:
        backend.post_processor = TemplateProcessing(
            single=f"{smol.bos_token} $A", special_tokens=[(smol.bos_token, smol.bos_token_id)]
        )
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=smol.bos_token if adds_bos else None,
        eos_token=smol.eos_token,
        pad_token="<|endoftext|>",
        model_max_length=POSITIONS,
    )
    tokenizer.add_special_tokens({"extra_special_tokens": list(special_tokens)})
    return tokenizer


def language_config(tokenizer, **extra):
    return {
        # Real checkpoints pad their embeddings past the tokenizer too.
        "vocab_size": -(-len(tokenizer) // 64) * 64,
        "hidden_size": 128,
        "intermediate_size": 256,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "max_position_embeddings": POSITIONS,
        "initializer_range": 0.2,
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "tie_word_embeddings": False,
        **extra,
    }


def _text():
    from transformers import LlamaConfig, LlamaForCausalLM

    tokenizer = tokenizer_with()
    return LlamaForCausalLM(LlamaConfig(**language_config(tokenizer))), tokenizer


def _qwen(model_class, processor_class, tower):
    from transformers import Qwen2VLImageProcessor, Qwen2VLVideoProcessor

    tokenizer = tokenizer_with(*QWEN_TOKENS)
    token_id = tokenizer.convert_tokens_to_ids
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [8, 12, 12]}
    config = model_class.config_class(
        text_config=language_config(tokenizer, rope_parameters=rope),
        vision_config={"depth": 2, "num_heads": 1, "initializer_range": 0.2, **tower},
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
        tie_word_embeddings=False,
    )
    model = model_class(config)
    model.generation_config.update(
        do_sample=True,
        temperature=0.01,
        top_k=1,
        top_p=0.001,
        eos_token_id=[tokenizer.eos_token_id, tokenizer.pad_token_id],
        pad_token_id=tokenizer.pad_token_id,
    )
    areas = {"shortest_edge": 3136, "longest_edge": 12_845_056}
    return model, processor_class(
        image_processor=Qwen2VLImageProcessor(size=dict(areas)),
        video_processor=Qwen2VLVideoProcessor(size=dict(areas)),
        tokenizer=tokenizer,
        chat_template=QWEN_TEMPLATE,
    )


def _qwen2_vl():
    from transformers import Qwen2VLForConditionalGeneration, Qwen2VLProcessor

    tower = {"embed_dim": 64, "mlp_ratio": 2, "hidden_size": 128}
    return _qwen(Qwen2VLForConditionalGeneration, Qwen2VLProcessor, tower)


def _qwen2_5_vl():
    from transformers import Qwen2_5_VLForConditionalGeneration, Qwen2_5_VLProcessor

    tower = {
        "hidden_size": 64,
        "intermediate_size": 128,
        "out_hidden_size": 128,
        "fullatt_block_indexes": [1],
        "tokens_per_second": 2,
    }
    return _qwen(Qwen2_5_VLForConditionalGeneration, Qwen2_5_VLProcessor, tower)


def _clip_llava(model_class, tokenizer, language):
    return model_class(
        model_class.config_class(
            text_config=language_config(tokenizer, model_type=language),
            vision_config={"model_type": "clip_vision_model", "image_size": 336, **TOWER},
            image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
            tie_word_embeddings=False,
        )
    )


def _llava():
    from transformers import CLIPImageProcessor, LlavaForConditionalGeneration, LlavaProcessor

    tokenizer = tokenizer_with("<image>", adds_bos=True)
    return _clip_llava(LlavaForConditionalGeneration, tokenizer, "llama"), LlavaProcessor(
        CLIPImageProcessor(**CLIP_SIZES), tokenizer, chat_template=LLAVA_TEMPLATE, **CLIP_FEATURES
    )


def _llava_next():
    from transformers import (
        LlavaNextForConditionalGeneration,
        LlavaNextImageProcessor,
        LlavaNextProcessor,
    )

    tokenizer = tokenizer_with("<image>", adds_bos=True)
    model = _clip_llava(LlavaNextForConditionalGeneration, tokenizer, "llama")
    images = LlavaNextImageProcessor(
        image_grid_pinpoints=model.config.image_grid_pinpoints, **CLIP_SIZES
    )
    return model, LlavaNextProcessor(
        images, tokenizer, chat_template=LLAVA_NEXT_TEMPLATE, **CLIP_FEATURES
    )


def _llava_onevision():
    from transformers import (
        LlavaOnevisionConfig,
        LlavaOnevisionForConditionalGeneration,
        LlavaOnevisionImageProcessor,
        LlavaOnevisionProcessor,
        LlavaOnevisionVideoProcessor,
    )

    tokenizer = tokenizer_with("<image>", "<video>")
    tower = {"model_type": "siglip_vision_model", "image_size": 384, "vision_use_head": False}
    config = LlavaOnevisionConfig(
        text_config=language_config(tokenizer, model_type="qwen2"),
        vision_config=tower | TOWER,
        image_token_index=tokenizer.convert_tokens_to_ids("<image>"),
        video_token_index=tokenizer.convert_tokens_to_ids("<video>"),
        tie_word_embeddings=False,
    )
    halves = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    return LlavaOnevisionForConditionalGeneration(config), LlavaOnevisionProcessor(
        image_processor=LlavaOnevisionImageProcessor(**halves),
        video_processor=LlavaOnevisionVideoProcessor(**halves),
        tokenizer=tokenizer,
        num_image_tokens=729,
        vision_feature_select_strategy="full",
        chat_template=ONEVISION_TEMPLATE,
    )


_RECIPES = {
    "text": _text,
    "qwen2-vl": _qwen2_vl,
    "qwen2.5-vl": _qwen2_5_vl,
    "llava": _llava,
    "llava-next": _llava_next,
    "llava-onevision": _llava_onevision,
}
KINDS = tuple(_RECIPES)
