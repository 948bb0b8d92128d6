"""From a generation to the body that TGI takes, within that server's limits."""

import json
from typing import Any

from beamsplit.engines.tgi.server import Server
from beamsplit.errors import InvalidRequest, context_overflow
from beamsplit.generation import Generation, Sampling


def build_request_body(generation: Generation, server: Server, tokenizer: Any) -> dict[str, Any]:
    """Builds the body of a request to TGI. It blocks, to count the prompt's tokens."""
    sampling, inputs = generation.sampling, _write_inputs(generation, server, tokenizer)
    _check_best_of(sampling, server)
    parameters = {
        "details": True,
        "max_new_tokens": min(sampling.max_tokens, _measure_room(inputs, server, tokenizer)),
        "stop": _list_stops(generation, tokenizer)[: server.max_stop_sequences],
        "repetition_penalty": sampling.repetition_penalty,
        "frequency_penalty": sampling.frequency_penalty or None,
        "top_n_tokens": sampling.logprobs or None,
        "grammar": _translate_grammar(generation),
        **_translate_randomness(sampling),
    }
    return {"inputs": inputs, "parameters": {k: v for k, v in parameters.items() if v is not None}}


def _write_inputs(generation: Generation, server: Server, tokenizer: Any) -> str:
    # TGI may download whatever follows `![](`. With a space it is still Markdown, but only text.
    text = generation.prompt.replace("![](", "![ ](")
    if generation.token_ids[0] != tokenizer.bos_token_id:
        return text
    bos: str = tokenizer.bos_token
    return ("" if server.adds_bos else bos) + text.removeprefix(bos)


def _measure_room(inputs: str, server: Server, tokenizer: Any) -> int:
    (encoding,) = tokenizer.backend_tokenizer.encode_batch_fast([inputs], add_special_tokens=False)
    count = len(encoding) + server.adds_bos
    limit = min(server.max_input_tokens, server.max_total_tokens - 1)
    if count > limit:
        needs = f"The prompt needs {count:,} tokens, and its TGI server takes {limit:,}"
        raise context_overflow(server.max_total_tokens, needs)
    return server.max_total_tokens - count


def _list_stops(generation: Generation, tokenizer: Any) -> list[str]:
    """Lists the stop strings to send to TGI.

    They only save TGI work: it takes few and misses some, so the engine matches all itself."""
    sampling, added = generation.sampling, tokenizer.added_tokens_decoder
    markers = sorted((sampling.stop_token_ids - {tokenizer.eos_token_id}) & added.keys())
    # TGI would also match a stop string inside the reasoning.
    strings = () if generation.preamble else sampling.stop
    return [*(added[token_id].content for token_id in markers), *strings]


def _translate_randomness(sampling: Sampling) -> dict[str, Any]:
    """Translates the sampling settings.

    TGI refuses a temperature of 0 and a `top_p` of 1, and samples if it is given either."""
    if sampling.temperature == 0:
        return {"do_sample": False}
    return {
        "do_sample": True,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p if sampling.top_p < 1 else None,
        "top_k": sampling.top_k or None,
        "seed": sampling.seed,
        "best_of": sampling.best_of if sampling.best_of > 1 else None,
    }


def _check_best_of(sampling: Sampling, server: Server) -> None:
    if (count := sampling.best_of) == 1:
        return
    if count > server.max_best_of:
        raise InvalidRequest(
            f"best_of is {count}; this model's TGI server allows {server.max_best_of}.", "best_of"
        )
    if sampling.temperature == 0 or sampling.seed is not None:
        raise InvalidRequest(
            f"best_of is {count}, which needs a temperature above 0 and no seed.", "best_of"
        )


def _translate_grammar(generation: Generation) -> dict[str, Any] | None:
    if (grammar := generation.grammar) is None:
        return None
    if grammar.json_schema is not None:
        return {"type": "json", "value": json.loads(grammar.json_schema)}
    return {"type": "regex", "value": grammar.regex}
