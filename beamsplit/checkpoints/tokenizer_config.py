"""What tokenizer_config.json says that transformers does not apply as it loads a tokenizer."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

from beamsplit.capabilities import Task
from beamsplit.checkpoints.ignored import describe_ignored, name_unread_keys

FILE = "tokenizer_config.json"
SWITCHES = ("add_bos_token", "add_eos_token")
# Every tokenizer class reads these, or they only describe the file or the last call before saving.
KNOWN = {
    *SWITCHES,
    *("added_tokens_decoder", "additional_special_tokens", "extra_special_tokens", "auto_map"),
    *("model_specific_special_tokens", "chat_template", "response_template", "model_input_names"),
    *("chat_control_tokens", "sanitize_control_tokens", "fix_mistral_regex", "model_max_length"),
    *("max_len", "truncation_side", "padding_side", "split_special_tokens", "tokenizer_class"),
    *("clean_up_tokenization_spaces", "processor_class", "name_or_path", "backend", "is_local"),
    *("special_tokens_map_file", "tokenizer_file", "local_files_only", "from_slow", "verbose"),
    *("vocab_size", "max_length", "stride", "truncation_strategy", "pad_to_multiple_of"),
    *("pad_token_type_id", "use_fast", "errors", "do_basic_tokenize", "legacy", "trim_offsets"),
}


def apply(tokenizer: Any, stated: Mapping[str, Any], task: Task) -> None:
    """Applies the settings in tokenizer_config.json that transformers leaves out.

    transformers 5 drops `add_bos_token` and `add_eos_token` wherever there is a tokenizer.json.
    But the model was trained with those tokens, and a last-token embedder pools the EOS token."""
    tokenizer.truncation_side = stated.get("truncation_side") or tokenizer.truncation_side
    wants_bos = bool(stated.get("add_bos_token"))
    wants_eos = bool(stated.get("add_eos_token")) and task != "generate"
    if not (wants_bos or wants_eos) or not hasattr(tokenizer, "update_post_processor"):
        return
    before, after = _find_tokens_around(tokenizer)
    # transformers can only write the two ends afresh, which would lose any other token there.
    is_plain = before in ([], [tokenizer.bos_token_id]) and after in ([], [tokenizer.eos_token_id])
    if is_plain and ((wants_bos and not before) or (wants_eos and not after)):
        tokenizer.add_bos_token = wants_bos or bool(before)
        tokenizer.add_eos_token = wants_eos or bool(after)


def name_ignored(
    tokenizer: Any, stated: Mapping[str, Any], task: Task, context: int
) -> Iterator[str]:
    for key, added in zip(SWITCHES, _find_tokens_around(tokenizer), strict=True):
        if stated.get(key) is not None and bool(stated[key]) != bool(added):
            reason = "tokenizer.json adds one" if added else "none is added"
            if key == "add_eos_token" and task == "generate" and not added:
                reason = "a prompt must stay open for its reply"
            yield describe_ignored(FILE, key, stated[key], reason)
    if task == "generate":
        yield from _name_ignored_in_chat(tokenizer, stated, context)
    classes = type(tokenizer).__mro__
    read = {name for each in classes for name in inspect.signature(each).parameters}
    tokens = {key for key in stated if key.endswith("_token")}
    reason = f"transformers' {classes[0].__name__} has no such option"
    yield from name_unread_keys(FILE, stated, KNOWN | read | tokens, reason)


def _name_ignored_in_chat(tokenizer: Any, stated: Mapping[str, Any], context: int) -> Iterator[str]:
    if stated.get(key := "clean_up_tokenization_spaces"):
        yield describe_ignored(FILE, key, True, "a reply keeps the spaces that the model wrote")
    if (length := tokenizer.model_max_length) < context:
        reason = f"the context is {context:,}, unless you set engine_args.max_model_len"
        yield describe_ignored(FILE, "model_max_length", length, reason)
    if isinstance(templates := tokenizer.chat_template, dict):
        for name in sorted(templates.keys() - {"default", "tool_use"}):
            yield f"its chat template {name!r} is ignored: only default and tool_use are used"


def _find_tokens_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Finds what the tokenizer puts before a text, and after it."""
    whole, text = tokenizer.encode("a"), tokenizer.encode("a", add_special_tokens=False)
    start = whole.index(text[0]) if text and text[0] in whole else 0
    return whole[:start], whole[start + len(text) :]
