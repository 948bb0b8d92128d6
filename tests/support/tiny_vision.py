"""Recipes for `tiny_checkpoint`: recent vision families, with their real chat templates."""

import transformers as hf
from tokenizers import AddedToken
from tokenizers.processors import TemplateProcessing

from tests.support.downloads import SMOLVLM2
from tests.support.templates import real_templates
from tests.tiny import POSITIONS, QWEN_TOKENS, TOKENIZER, TOWER, language_config, tokenizer_with

UNTIED = {"tie_word_embeddings": False}
# With the usual 0.02, a tower's output is too faint to change the reply.
LOUD = {"initializer_range": 0.2}


def _chatml(image, video=""):
    """For the families whose template trl lacks: ChatML, with the family's placeholders."""
    return f"{{%- set media = { {'image': image, 'video': video} } -%}}" + CHATML


CHATML = r"""
{{- bos_token or '' -}}
{%- for message in messages -%}
  {{- '<|im_start|>' ~ message.role ~ '\n' -}}
  {%- set parts = [{'text': message.content}] if message.content is string else message.content -%}
  {%- for part in parts -%}{{- media.get(part.type, part.text) -}}{%- endfor -%}
  {{- '<|im_end|>\n' -}}
{%- endfor -%}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' -}}
""".strip()


def _tokenizer(bos, eos, *others, **named):
    """SmolLM2's vocabulary with a family's tokens. The `named` ones become attributes."""
    backend = hf.AutoTokenizer.from_pretrained(TOKENIZER).backend_tokenizer
    backend.add_special_tokens([token for token in (bos, eos, *others, *named.values()) if token])
    if bos:
        backend.post_processor = TemplateProcessing(
            single=f"{bos} $A", special_tokens=[(bos, backend.token_to_id(bos))]
        )
    return hf.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token=bos,
        eos_token=eos,
        pad_token="<|endoftext|>",
        model_max_length=POSITIONS,
        **named,
    )


def _qwen3(model_class, template, text, tower):
    tokenizer = tokenizer_with(*QWEN_TOKENS)
    tokenizer.add_tokens(["<think>", "</think>", "<tool_call>", "</tool_call>"])
    token_id = tokenizer.convert_tokens_to_ids
    sizes = {"depth": 2, "num_heads": 1, "hidden_size": 64, "intermediate_size": 128}
    config = model_class.config_class(
        text_config=language_config(tokenizer, head_dim=64, **text),
        vision_config={"out_hidden_size": 128, **sizes, **LOUD, **tower},
        image_token_id=token_id("<|image_pad|>"),
        video_token_id=token_id("<|video_pad|>"),
        vision_start_token_id=token_id("<|vision_start|>"),
        vision_end_token_id=token_id("<|vision_end|>"),
        **UNTIED,
    )
    images = hf.Qwen2VLImageProcessor(
        size={"shortest_edge": 65_536, "longest_edge": 16_777_216},
        patch_size=16,
        image_mean=[0.5] * 3,
        image_std=[0.5] * 3,
    )
    clips = hf.Qwen3VLVideoProcessor(size={"shortest_edge": 4096, "longest_edge": 25_165_824})
    processor = hf.Qwen3VLProcessor(images, tokenizer, clips, real_templates()[template])
    return model_class(config), processor


def _mrope(sections, **extra):
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_interleaved": True}
    return {"rope_parameters": {"mrope_section": sections, **rope, **extra}}


def _qwen3_vl():
    tower = {"deepstack_visual_indexes": [0]}
    return _qwen3(hf.Qwen3VLForConditionalGeneration, "qwen3_vl", _mrope([12, 10, 10]), tower)


def _qwen3_5():
    text = {
        "layer_types": ["linear_attention", "full_attention"],
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 2,
        **_mrope([3, 3, 2], partial_rotary_factor=0.25),
    }
    return _qwen3(hf.Qwen3_5ForConditionalGeneration, "qwen3_5_nothink", text, {})


def _gemma_language(tokenizer, **extra):
    # Like Gemma's own vocabulary, this has a token for each run of new lines.
    tokenizer.add_tokens([AddedToken("\n" * count, normalized=False) for count in range(1, 7)])
    layers = {"layer_types": ["sliding_attention", "full_attention"], "sliding_window": 512}
    return language_config(tokenizer, head_dim=64, **layers, **extra)


def _gemma3():
    tokenizer = _tokenizer(
        *("<bos>", "<end_of_turn>", "<start_of_turn>"),
        boi_token="<start_of_image>",
        eoi_token="<end_of_image>",
        image_token="<image_soft_token>",
    )
    config = hf.Gemma3Config(
        text_config=_gemma_language(tokenizer),
        vision_config={"image_size": 448, "vision_use_head": False, **TOWER},
        boi_token_index=tokenizer.boi_token_id,
        eoi_token_index=tokenizer.eoi_token_id,
        image_token_index=tokenizer.image_token_id,
        **UNTIED,
        **LOUD,
    )
    model = hf.Gemma3ForConditionalGeneration(config)
    # It starts as zeros, which would hide the image.
    model.model.multi_modal_projector.mm_input_projection_weight.data.normal_(std=0.2)
    images = hf.Gemma3ImageProcessor(size={"height": 448, "width": 448})
    return model, hf.Gemma3Processor(images, tokenizer, real_templates()["gemma3"])


def _gemma4():
    names = ("tool", "tool_call", "tool_response", "channel")
    tokenizer = _tokenizer(
        *("<bos>", "<turn|>", "<|turn>", "<|video|>", "<|think|>", '<|"|>'),
        *(token for name in names for token in (f"<|{name}>", f"<{name}|>")),
        **{"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"},
        **{"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"},
    )
    text = _gemma_language(tokenizer, global_head_dim=128, hidden_size_per_layer_input=16)
    tower = {"num_key_value_heads": 1, "position_embedding_size": 1024, "patch_size": 16}
    config = hf.Gemma4Config(
        text_config=text | {"vocab_size_per_layer_input": text["vocab_size"]},
        vision_config=TOWER | tower | LOUD | {"default_output_length": 280},
        boi_token_id=tokenizer.boi_token_id,
        eoi_token_id=tokenizer.eoi_token_id,
        image_token_id=tokenizer.image_token_id,
        video_token_id=tokenizer.convert_tokens_to_ids("<|video|>"),
        **UNTIED,
        **LOUD,
    )
    return hf.Gemma4ForConditionalGeneration(config), hf.Gemma4Processor(
        hf.Gemma4AudioFeatureExtractor(),
        hf.Gemma4ImageProcessor(),
        tokenizer,
        hf.Gemma4VideoProcessor(),
        real_templates()["gemma4"],
    )


def _mistral3():
    pairs = ("INST", "SYSTEM_PROMPT", "MODEL_SETTINGS", "AVAILABLE_TOOLS", "TOOL_RESULTS", "THINK")
    tokenizer = _tokenizer(
        *("<s>", "</s>", "[IMG]", "[IMG_BREAK]", "[IMG_END]", "[TOOL_CALLS]", "[ARGS]"),
        *(token for name in pairs for token in (f"[{name}]", f"[/{name}]")),
    )
    config = hf.Mistral3Config(
        text_config=language_config(tokenizer, model_type="mistral", sliding_window=None),
        vision_config={"model_type": "pixtral", "image_size": 1540, **TOWER, **LOUD},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
        **UNTIED,
    )
    return hf.Mistral3ForConditionalGeneration(config), hf.PixtralProcessor(
        hf.PixtralImageProcessor(size={"longest_edge": 1540}, patch_size=14),
        tokenizer,
        patch_size=14,
        spatial_merge_size=2,
        chat_template=real_templates()["mistral_medium_3_5"],
    )


def _llama4():
    names = ("header_start", "header_end", "python_start", "python_end", "image_start", "image_end")
    tokenizer = _tokenizer(
        *("<|begin_of_text|>", "<|eot|>", "<|image|>", "<|patch|>"),
        *(f"<|{name}|>" for name in (*names, "tile_x_separator", "tile_y_separator")),
    )
    token_id = tokenizer.convert_tokens_to_ids
    experts = {"num_local_experts": 2, "intermediate_size_mlp": 256, "no_rope_layer_interval": 2}
    widths = dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 64)
    config = hf.Llama4Config(
        text_config=language_config(tokenizer, head_dim=64, **experts),
        vision_config=TOWER | widths | LOUD | {"image_size": 336, "intermediate_size": 256},
        boi_token_index=token_id("<|image_start|>"),
        eoi_token_index=token_id("<|image_end|>"),
        image_token_index=token_id("<|patch|>"),
    )
    # The processor carries Llama 4's template.
    processor = hf.Llama4Processor(hf.Llama4ImageProcessor(), tokenizer)
    return hf.Llama4ForConditionalGeneration(config), processor


def _internvl():
    tokenizer = _tokenizer(
        *(None, "<|im_end|>"),
        start_image_token="<img>",
        end_image_token="</img>",
        context_image_token="<IMG_CONTEXT>",
        video_token="<video>",
    )
    config = hf.InternVLConfig(
        text_config=language_config(tokenizer, model_type="qwen2"),
        vision_config=TOWER | LOUD | {"attention_bias": True},
        image_token_id=tokenizer.context_image_token_id,
        **UNTIED,
    )
    return hf.InternVLForConditionalGeneration(config), hf.InternVLProcessor(
        hf.GotOcr2ImageProcessor(size={"height": 448, "width": 448}),
        tokenizer,
        hf.InternVLVideoProcessor(),  # Its default size is not the one that the model takes.
        chat_template=_chatml("<IMG_CONTEXT>\n", "<video>\n"),
    )


def _smolvlm2():
    """The real checkpoint's processor and tokenizer, with fewer tiles for each image."""
    processor = hf.AutoProcessor.from_pretrained(SMOLVLM2)
    processor.image_processor.size = {"longest_edge": 1024}
    text = language_config(processor.tokenizer, model_type="llama", pad_token_id=2)
    config = hf.SmolVLMConfig(
        text_config=text,
        vision_config=TOWER | LOUD | {"image_size": 512, "patch_size": 16},
        image_token_id=processor.image_token_id,
        scale_factor=4,
        pad_token_id=2,
        **UNTIED,
    )
    return hf.SmolVLMForConditionalGeneration(config), processor


def _lfm2_vl():
    markers = ("<|image_start|>", "<|image_end|>", "<|img_thumbnail|>")
    tokenizer = _tokenizer("<|startoftext|>", "<|im_end|>", "<image>", *markers)
    layers = {"layer_types": ["conv", "full_attention"], "model_type": "lfm2"}
    config = hf.Lfm2VlConfig(
        text_config=language_config(tokenizer, **layers),
        vision_config=TOWER | {"model_type": "siglip2_vision_model", "patch_size": 16},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        projector_hidden_size=64,
        **UNTIED,
    )
    template = real_templates()["lfm2_2_5_vl"]
    processor = hf.Lfm2VlProcessor(hf.Lfm2VlImageProcessor(), tokenizer, template)
    return hf.Lfm2VlForConditionalGeneration(config), processor


def _mllama():
    tokenizer = _tokenizer("<|begin_of_text|>", "<|im_end|>", "<|image|>", "<|python_tag|>")
    layers = {"num_global_layers": 1, "intermediate_layers_indices": [0], "vision_output_dim": 128}
    config = hf.MllamaConfig(
        text_config=language_config(tokenizer, cross_attention_layers=[1], pad_token_id=0),
        vision_config=TOWER | LOUD | layers | {"image_size": 224},
        image_token_index=tokenizer.convert_tokens_to_ids("<|image|>"),
    )
    model = hf.MllamaForConditionalGeneration(config)
    # It starts as zero, which would hide the image.
    model.model.language_model.layers[1].cross_attn_attn_gate.data.fill_(1)
    images = hf.MllamaImageProcessor(size={"height": 224, "width": 224})
    return model, hf.MllamaProcessor(images, tokenizer, _chatml("<|image|>"))


def _glm4v():
    marks = {
        kind: (f"<|begin_of_{kind}|>", f"<|{kind}|>", f"<|end_of_{kind}|>")
        for kind in ("image", "video")
    }
    tokenizer = _tokenizer(None, "<|im_end|>", *marks["image"], *marks["video"])
    token_ids = {
        f"{kind}{role}_token_id": tokenizer.convert_tokens_to_ids(token)
        for kind, tokens in marks.items()
        for role, token in zip(("_start", "", "_end"), tokens, strict=True)
    }
    rope = {"rope_type": "default", "mrope_section": [4, 6, 6], "partial_rotary_factor": 0.5}
    config = hf.Glm4vConfig(
        text_config=language_config(tokenizer, rope_parameters=rope),
        vision_config=TOWER | LOUD | {"out_hidden_size": 128},
        **token_ids,
    )
    template = _chatml(*map("".join, marks.values()))
    return hf.Glm4vForConditionalGeneration(config), hf.Glm4vProcessor(
        hf.Glm4vImageProcessor(), tokenizer, hf.Glm4vVideoProcessor(), template
    )


RECIPES = {
    "qwen3-vl": _qwen3_vl,
    "qwen3.5": _qwen3_5,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "mistral3": _mistral3,
    "llama4": _llama4,
    "internvl": _internvl,
    "smolvlm2": _smolvlm2,
    # Beamsplit has no record of these three.
    "lfm2-vl": _lfm2_vl,
    "mllama": _mllama,
    "glm4v": _glm4v,
}
