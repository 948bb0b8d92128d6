"""The fields that a Messages request may not have, since to ignore one would be a wrong answer."""

from collections.abc import Mapping
from typing import Any

from beamsplit.errors import InvalidRequest

CHAT_FIELDS = (
    *("n", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty"),
    *("logit_bias", "allowed_token_ids", "bad_words", "stop_token_ids", "ignore_eos"),
    *("logprobs", "top_logprobs", "prompt_logprobs", "return_token_ids", "truncate_prompt_tokens"),
    *("structured_outputs", "regex", "ebnf", "json_schema"),
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar"),
)
REFUSED = {
    "container": "this server runs no code, and so no skills",
    "mcp_servers": "this server runs no tools; offer them as custom tools that your client runs",
    "compaction": "summarise the history in your client",
    "thread": "send the whole conversation each time",
    "resumption": "to continue a reply, send it back as the last message",
    # vLLM adds these to Anthropic's.
    **dict.fromkeys(("kv_transfer_params", "ec_transfer_params"), "one replica does all the work"),
    "vllm_xargs": "a request cannot run code in the sampler",
    "watermarking": "replies are not watermarked",
    **dict.fromkeys(CHAT_FIELDS, "send it to /v1/chat/completions"),
    "stop": "send stop_sequences",
    "response_format": "send output_config.format",
    "enable_thinking": "send thinking",
    "reasoning_effort": "send output_config.effort",
    "thinking_token_budget": "send thinking.budget_tokens",
}
"""Each field, with what to know or send instead."""
# For the other fields, false, 0 and empty values ask for nothing.
ASKS_FOR_NOTHING: dict[str, Any] = {
    "n": 1,
    "repetition_penalty": 1,
    "response_format": {"type": "text"},
}
ACTS_THROUGH = {"container": "skills", "resumption": "token"}
"""Without that key, the field concerns only tools that the server would run, and none runs here."""


def refuse_unsupported(body: Mapping[str, Any], may_call_any_tool: bool) -> None:
    for name in sorted(REFUSED.keys() & body.keys()):
        value = body[name]
        if name in ACTS_THROUGH:
            value = isinstance(value, dict) and value.get(ACTS_THROUGH[name])
        if name == "mcp_servers" and not may_call_any_tool:
            continue
        if value and value not in (ASKS_FOR_NOTHING.get(name), {"type": "disabled"}):
            raise InvalidRequest(f"{name} is not supported: {REFUSED[name]}.", name)
