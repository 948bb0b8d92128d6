"""A model's sampling defaults: its config's `sampling`, over its generation_config.json."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pydantic import NonNegativeInt, TypeAdapter

from beamsplit.checkpoints.ignored import describe_ignored, name_unread_keys
from beamsplit.errors import ConfigError
from beamsplit.families import Family
from beamsplit.hub import read_optional_json
from beamsplit.settings import ModelSettings, SamplingDefaults
from beamsplit.settings.sampling import MAX_BAD_WORD_TOKENS, MAX_BAD_WORDS, TOKEN_FIELDS

FILE = "generation_config.json"
SAME_NAMES = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")
# Each key that is honoured, and the field of `sampling` that it fills.
FIELDS = {
    **{key: key for key in (*SAME_NAMES, "presence_penalty", "frequency_penalty")},
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "stop_strings": "stop",
    "sequence_bias": "logit_bias",
    "suppress_tokens": "bad_words",
    "bad_words_ids": "bad_words",
}
# The ways of decoding that no engine here has, each with the value that turns it off.
OFF_VALUES: dict[str, float | None] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "num_return_sequences", "typical_p"), 1),
    **dict.fromkeys(("length_penalty", "encoder_repetition_penalty", "guidance_scale"), 1),
    **dict.fromkeys(("no_repeat_ngram_size", "min_length", "begin_suppress_tokens")),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id")),
    "max_length": 20,
}
# These describe the file, or change only how fast transformers' `generate` is and what it returns.
NO_EFFECT = {
    *("_from_model_config", "_commit_hash", "transformers_version", "bos_token_id", "pad_token_id"),
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "low_memory"),
    *("compile_config", "disable_compile", "continuous_batching_config", "prefill_chunk_size"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "renormalize_logits", "use_mtp", "speculation_type"),
    *("is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule", "target_lookbehind"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
}
# A key with this value changes nothing, so it is not reported even if the engine lacks it.
NEUTRAL = {"min_p": 0, "presence_penalty": 0, "frequency_penalty": 0, "min_new_tokens": 0}
TOKEN_RUNS = TypeAdapter(list[tuple[NonNegativeInt, ...]])


@dataclass(frozen=True)
class Defaults:
    fields: Mapping[str, Any]
    """Under the names that a `Request` has for them."""
    banned: tuple[tuple[int, ...], ...]
    """Runs of tokens that a reply may not complete, unless `bad_words` is set."""
    ignored: tuple[str, ...]


def read_generation_config(folder: Path) -> tuple[str, dict[str, Any]]:
    """Returns the file's name and its keys. As in transformers, config.json stands in for a missing
    one."""
    if (folder / FILE).exists():
        return FILE, dict(read_optional_json(folder / FILE))
    config, keys = read_optional_json(folder / "config.json"), (*FIELDS, *OFF_VALUES, "do_sample")
    stated = {key: config[key] for key in keys if key in config}
    ends = config.get("eos_token_id", (config.get("text_config") or {}).get("eos_token_id"))
    return "config.json", stated | {"eos_token_id": ends}


def list_end_tokens(stated: Mapping[str, Any]) -> list[int]:
    ends = stated.get("eos_token_id")
    return [end for end in (ends if isinstance(ends, list) else [ends]) if end is not None]


def read_defaults(
    folder: Path, settings: ModelSettings, family: Family, vocab_size: int
) -> Defaults:
    file, stated = read_generation_config(folder)
    own = {key: value for key, value in settings.sampling if value is not None}
    try:
        _check_token_ids(own, vocab_size)
    except ValueError as error:
        raise ConfigError(f"model {settings.name!r}: sampling.{error}") from None

    fields: dict[str, Any] = {}
    banned: list[tuple[int, ...]] = []
    ignored = list(_name_unread(file, stated))
    for key, field in FIELDS.items():
        if (value := stated.get(key)) in (None, [], NEUTRAL.get(key)) or field in own:
            continue
        try:
            if key in family.ignored_defaults:
                raise ValueError("it would make every temperature greedy")
            if field in settings.spec.unsupported:
                raise ValueError(f"engine {settings.engine!r} cannot apply it")
            if field == "bad_words":
                banned = _check_runs(banned + _read_runs(key, stated), vocab_size)
            else:
                fields |= _read_field(field, value, vocab_size)
        except (ValueError, TypeError) as error:
            reason = str(error) if type(error) is ValueError else "the value is not valid"
            ignored.append(describe_ignored(file, key, value, reason))
    if stated.get("do_sample") is False:
        fields["temperature"] = 0.0
    fields |= own
    if detection := fields.pop("repetition_detection", None):
        fields["repetition"] = detection.repetition()
    return Defaults(fields, tuple(filter(None, banned)), tuple(ignored))


def _name_unread(file: str, stated: Mapping[str, Any]) -> Iterator[str]:
    off = {key for key, value in OFF_VALUES.items() if stated.get(key) == value}
    known = {*FIELDS, *NO_EFFECT, *off, "do_sample", "eos_token_id"}
    return name_unread_keys(file, stated, known)


def _read_field(field: str, value: Any, vocab_size: int) -> dict[str, Any]:
    if field == "logit_bias":
        if any(len(run) != 1 for run, _ in value):
            raise ValueError("only single tokens can have a bias")
        value = {run[0]: bias for run, bias in value}
    fields = {field: getattr(SamplingDefaults.model_validate({field: value}), field)}
    _check_token_ids(fields, vocab_size)
    return fields


def _read_runs(key: str, stated: Mapping[str, Any]) -> list[tuple[int, ...]]:
    if key == "suppress_tokens":
        return TOKEN_RUNS.validate_python([[token_id] for token_id in stated[key]])
    # As in transformers, a bad word cannot keep a reply from ending.
    ends = [[token_id] for token_id in list_end_tokens(stated)]
    return TOKEN_RUNS.validate_python([run for run in stated[key] if run not in ends])


def _check_runs(runs: list[tuple[int, ...]], vocab_size: int) -> list[tuple[int, ...]]:
    token_ids = [token_id for run in runs for token_id in run]
    if len(runs) > 2 * MAX_BAD_WORDS or len(token_ids) > MAX_BAD_WORD_TOKENS:
        raise ValueError(f"at most {2 * MAX_BAD_WORDS} words can be banned")
    if max(token_ids, default=0) >= vocab_size:
        raise ValueError(f"the model's tokens end at {vocab_size - 1}")
    return runs


def _check_token_ids(fields: Mapping[str, Any], vocab_size: int) -> None:
    for field in TOKEN_FIELDS:
        if (highest := max(fields.get(field, ()), default=0)) >= vocab_size:
            raise ValueError(
                f"{field} holds the token {highest}, and the model has 0 to {vocab_size - 1}"
            )
