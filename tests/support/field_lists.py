"""Reads the fields of vLLM's and SGLang's requests from their source."""

import ast
import importlib.util
import sys
from pathlib import Path

import pytest

from beamsplit.api.http.spelling import list_declared_names
from beamsplit.api.openai.chat.request import ChatRequest
from beamsplit.api.openai.completions import CompletionRequest
from beamsplit.api.openai.fields.unsupported import REFUSED, REFUSED_WHEN_USED
from beamsplit.api.openai.responses.request import ResponsesRequest

# For each server: a file, a class in it, and ours for the same purpose.
REQUESTS = {
    "vllm": [
        ("entrypoints/openai/chat_completion/protocol.py", "ChatCompletionRequest", ChatRequest),
        ("entrypoints/openai/completion/protocol.py", "CompletionRequest", CompletionRequest),
        ("entrypoints/openai/responses/protocol.py", "ResponsesRequest", ResponsesRequest),
    ],
    "sglang": [
        ("srt/entrypoints/openai/protocol.py", "ChatCompletionRequest", ChatRequest),
        ("srt/entrypoints/openai/protocol.py", "CompletionRequest", CompletionRequest),
    ],
}
HARMLESS = frozenset(
    {
        # Bookkeeping.
        *(
            "user",
            "rid",
            "custom_labels",
            "request_id",
            "safety_identifier",
        ),
        *("prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"),
        # It limits the tools that a server runs itself, and this one runs none.
        "max_tool_calls",
        # When and where a request runs.
        *("priority", "session_id", "routed_dp_rank", "data_parallel_rank"),
        *("disagg_prefill_dp_rank", "disagg_local_prefill"),
        # How a stream is cut into chunks.
        *("stream_interval", "stream_reasoning"),
        # vLLM ignores these too, outside its /render routes.
        *("return_token_offsets", "mm_payload", "return_mm_kwargs"),
        # Choices of method, or options of a field that is refused.
        *("length_penalty", "early_stopping", "audio", "sampling_logprobs_mode"),
        *("routed_experts_prompt_start", "routed_experts_start_len"),
        *("guided_decoding_backend", "spaces_between_special_tokens"),
        *("return_flat_raw_top_logprobs_b64", "return_flat_raw_sampling_mask_b64"),
    }
)
"""These are ignored, because a reply is the same with them and without."""

# vLLM has removed these, but clients that were written for it still send them.
OLDER = {
    *("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"),
    *("guided_decoding_backend", "guided_whitespace_pattern"),
    *("best_of", "early_stopping", "logits_processors"),
}


def source_of(package):
    """The package that is installed, or else the copy that the Makefile unpacks to be read."""
    if spec := importlib.util.find_spec(package):
        return Path(spec.submodule_search_locations[0])
    folder = Path(sys.prefix) / f"{package}-source" / package
    if not folder.is_dir():
        target = "lint" if package == "vllm" else "test-slow"
        pytest.skip(f"{package}'s source is not in {folder.parent}; `make {target}` puts it there")
    return folder


def fields_in(path, name):
    """A class's fields, with those of the bases that its file defines. Nothing is imported."""
    body = ast.parse(path.read_text()).body
    classes = {node.name: node for node in body if isinstance(node, ast.ClassDef)}
    own = {node.target.id for node in classes[name].body if isinstance(node, ast.AnnAssign)}
    bases = [base.id for base in classes[name].bases if getattr(base, "id", "") in classes]
    public = {field for field in own if not field.startswith("_")}
    return public.union(*(fields_in(path, base) for base in bases))


def ignored_in_silence(package):
    """The package's request fields that we neither declare, refuse, nor list as harmless."""
    ignored = set()
    for file, name, ours in REQUESTS[package]:
        theirs = fields_in(source_of(package) / file, name)
        assert {"temperature", "top_k", "cache_salt"} <= theirs
        refused = REFUSED.keys() | REFUSED_WHEN_USED.keys()
        unknown = (theirs | OLDER) - list_declared_names(ours) - refused - HARMLESS
        ignored |= {f"{name}.{field}" for field in unknown}
    return ignored
