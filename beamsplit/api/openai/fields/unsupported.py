"""The fields of vLLM's and SGLang's requests that Beamsplit does not act on.

A field that would change the reply gets a 400, since to ignore it would be a wrong answer. The
others are ignored, and tests/support/field_lists.py names them.
"""

from collections.abc import Container, Mapping
from typing import Any

from pydantic import BaseModel

from beamsplit.conversation import Conversation
from beamsplit.errors import InvalidRequest
from beamsplit.pipeline.request import Request

NO_BEAMS = "there is no beam search; send n for several samples"
NO_CODE = "a request cannot run code in the sampler; use logit_bias, bad_words or a format"
NO_DISAGGREGATION = "one replica both prefills and decodes"
NO_INTERNALS = "the model's and the engine's internals are not reported"
NO_MEDIA_OPTIONS = "in a chat, send min_pixels, max_pixels, fps or max_frames with a part"
NO_TAGS = "send tools, whose calls are constrained in the model's own format"
NO_WATERMARK = "replies are not watermarked"
OWN_SPACING = "JSON is written on one line, with at most a space after a comma or a colon"

REFUSED = {
    "use_beam_search": NO_BEAMS,
    **dict.fromkeys(("logits_processors", "vllm_xargs"), NO_CODE),
    **dict.fromkeys(("custom_logit_processor", "custom_params"), NO_CODE),
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params"), NO_DISAGGREGATION),
    **dict.fromkeys(("bootstrap_host", "bootstrap_port", "bootstrap_room"), NO_DISAGGREGATION),
    **dict.fromkeys(("return_hidden_states", "return_weight_versions"), NO_INTERNALS),
    **dict.fromkeys(("return_routed_experts", "return_spec_tokens_details"), NO_INTERNALS),
    **dict.fromkeys(("return_meta_info", "return_flat_raw_output_top_logprobs"), NO_INTERNALS),
    "return_sampling_mask": NO_INTERNALS,
    **dict.fromkeys(("return_flat_raw_sampling_mask", "enable_response_messages"), NO_INTERNALS),
    **dict.fromkeys(("watermarking", "watermark"), NO_WATERMARK),
    **dict.fromkeys(
        ("return_input_ids_in_sglext", "return_output_ids_in_sglext"), "send return_token_ids"
    ),
    "chat_template": "the server's config sets the template; a request has chat_template_kwargs",
    "lora_path": "a request names what answers it in model",
    "previous_input_messages": "send them as items in input",
    "prompt_embeds": "send prompt, as text or token ids",
    "return_cached_tokens_details": "read usage.prompt_tokens_details.cached_tokens",
    "session_params": "send the whole prompt each time; the prefix cache spares its cost",
    "stop_regex": "send stop, or a regex for the whole reply",
    "structural_tag": NO_TAGS,
    "task": "write the task in a message",
    # Chat and completions declare these, so only Responses refuses them.
    **dict.fromkeys(
        (
            *("response_format", "structured_outputs", "regex", "ebnf", "json_schema"),
            *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
            *("prompt_logprobs", "logprob_token_ids", "return_token_ids", "repetition_detection"),
        ),
        "only /v1/chat/completions and /v1/completions take it",
    ),
}
"""Each field, with what to know or send instead. False, 0 and empty values ask for nothing."""
ASKS_FOR_NOTHING = {"response_format": {"type": "text"}}
IMAGES, CLIPS = {"image", "document"}, {"video"}
REFUSED_WHEN_USED = {
    **dict.fromkeys(("mm_processor_kwargs", "media_io_kwargs"), (IMAGES | CLIPS, NO_MEDIA_OPTIONS)),
    **dict.fromkeys(("min_dynamic_patch", "max_dynamic_patch"), (IMAGES | CLIPS, NO_MEDIA_OPTIONS)),
    "images_config": (IMAGES, NO_MEDIA_OPTIONS),
    "video_config": (CLIPS, NO_MEDIA_OPTIONS),
    "use_audio_in_video": (CLIPS, "a clip's sound is not read"),
    "doc_split_options": (IMAGES, "a request is never split; send fewer pages at once"),
    "guided_whitespace_pattern": ({"json"}, OWN_SPACING),
}
"""Each field, with what a request must hold for it to take effect, and the advice."""


def refuse_unsupported(body: Mapping[str, Any], declared: Container[str]) -> None:
    for name in sorted(REFUSED.keys() & body.keys()):
        if body[name] and name not in declared and body[name] != ASKS_FOR_NOTHING.get(name):
            raise InvalidRequest(f"{name} is not supported: {REFUSED[name]}.", name)


def refuse_used(fields: Mapping[str, Any], request: Request) -> None:
    held, output = set[str](), request.raw_output
    if isinstance(request.prompt, Conversation):
        held, output = {part.kind for part in request.prompt.media_parts}, request.prompt.output
    if output and output.schema is not None:
        held.add("json")
    for name, value in sorted(fields.items()):
        needed, advice = REFUSED_WHEN_USED[name]
        # An endpoint that honours a field has read it into a model of its own.
        if value and needed & held and not isinstance(value, BaseModel):
            raise InvalidRequest(f"{name} is not supported: {advice}.", name)
