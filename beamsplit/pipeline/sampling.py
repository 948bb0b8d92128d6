"""Checks a request's sampling against its model, and settles it."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace

from beamsplit.errors import InvalidRequest, Unsuitable
from beamsplit.generation import Generation, Sampling
from beamsplit.pipeline.models import Model
from beamsplit.pipeline.request import UNSET, Request
from beamsplit.pipeline.token_filters import check_something_is_allowed, encode_bad_words
from beamsplit.prompts.prompter import Prompt
from beamsplit.settings.sampling import TOKEN_FIELDS

# Below this, sampling is greedy in all but name, and dividing by it overflows.
COLDEST = 1e-5
# The ingress holds and spells out every one, at a few microseconds each.
MAX_PROMPT_LOGPROBS = 2**18
# The ingress holds a whole reply's, at about 15 bytes each, until its last choice ends.
MAX_WHOLE_LOGPROBS = 2**24


def check_request(request: Request, model: Model, prompt: Prompt) -> None:
    """Refuses what this model and its engine cannot honour."""
    for field in sorted(model.engine.unsupported):
        if getattr(request, field) != getattr(UNSET, field):
            engine = model.checkpoint.settings.engine
            raise Unsuitable(
                f"{field} is not supported by model {model.name!r}, which runs on {engine}.", field
            )
    for field in (*TOKEN_FIELDS, "logprob_token_ids"):
        if token_ids := getattr(request, field):
            check_token_ids(token_ids, model, field)
    has_format = prompt.grammar or request.raw_output
    for field in ("min_tokens", "ignore_eos"):
        if has_format and getattr(request, field):
            raise InvalidRequest(
                f"{field} cannot be used with tools or a format, which decide where a reply ends.",
                field,
            )
    if has_format and request.allowed_token_ids:
        message = "allowed_token_ids cannot be used with tools or a format, which choose their own."
        raise InvalidRequest(message, "allowed_token_ids")
    if prompt.media_parts and request.prompt_logprobs is not None:
        message = "prompt_logprobs cannot be used with images or video, which have no logprobs."
        raise InvalidRequest(message, "prompt_logprobs")
    has_logprobs = request.top_logprobs is not None or request.prompt_logprobs is not None
    if has_logprobs and request.thinking_token_budget not in (None, -1):
        raise InvalidRequest(
            "thinking_token_budget cannot be used with logprobs: it adds tokens that have none.",
            "thinking_token_budget",
        )
    if request.best_of > 1 and request.stream:
        raise InvalidRequest("best_of compares whole replies, so it cannot be streamed.", "best_of")
    if prompt.typed_control_token and not model.engine.takes_token_ids:
        raise Unsuitable(
            f"The text holds the control token {prompt.typed_control_token!r}, which model "
            f"{model.name!r} would not read as text; remove it.",
            "messages",
        )


def check_token_ids(token_ids: Iterable[int], model: Model, field: str) -> None:
    size = model.checkpoint.vocab_size
    if (highest := max(token_ids, default=0)) >= size:
        raise InvalidRequest(
            f"{field} holds the token {highest}; model {model.name!r} has 0 to {size - 1}.", field
        )


def check_prompt_logprobs(request: Request, prompt_tokens: int) -> None:
    if request.prompt_logprobs is None:
        return
    if (count := prompt_tokens * request.n * (request.prompt_logprobs + 1)) > MAX_PROMPT_LOGPROBS:
        raise InvalidRequest(
            f"The prompt's logprobs and their alternatives come to {count:,}; the limit is "
            f"{MAX_PROMPT_LOGPROBS:,}. Ask for fewer alternatives, or send fewer prompts at once.",
            "prompt_logprobs",
        )


def _limit_by_logprobs(request: Request, max_tokens: int) -> int:
    """Returns how long each choice may be. A stated length that is too long is refused."""
    if request.stream or request.top_logprobs is None:
        return max_tokens
    alternatives = len(request.logprob_token_ids) or request.top_logprobs
    most = MAX_WHOLE_LOGPROBS // (request.choices * (1 + alternatives))
    if max_tokens > most and request.max_tokens:
        field = request.max_tokens_param
        raise InvalidRequest(
            f"{field} is {max_tokens:,}, but a reply that is not streamed holds at most "
            f"{MAX_WHOLE_LOGPROBS:,} logprobs and alternatives, which is {most:,} tokens for each "
            "choice here. Stream it, or ask for fewer choices or alternatives.",
            field,
        )
    return min(max_tokens, most)


def settle(request: Request, model: Model, prompt: Prompt, room: int, team: str = "") -> Sampling:
    """Settles the sampling of a request that already has its model's defaults.

    `room` is what the context has left for the reply."""
    temperature = 1.0 if request.temperature is None else request.temperature
    top_p, top_k = request.top_p, request.top_k or 0
    if (max_tokens := request.max_tokens) is None:
        default = model.checkpoint.defaults.fields.get("max_tokens", room)
        max_tokens = min(request.token_ceiling or default, room)
    max_tokens = _limit_by_logprobs(request, max_tokens)
    if request.min_tokens > max_tokens and "min_tokens" in request.stated:
        raise InvalidRequest(
            f"min_tokens is {request.min_tokens}, but the reply can have at most {max_tokens}.",
            "min_tokens",
        )
    stops = [request.stop] if isinstance(request.stop, str) else request.stop
    sampling = Sampling(
        max_tokens=max(1, max_tokens),
        min_tokens=min(request.min_tokens, max_tokens),
        temperature=0.0 if temperature < COLDEST or top_p == 0 else temperature,
        top_p=top_p or 1.0,
        top_k=top_k if 0 < top_k < model.checkpoint.vocab_size else 0,
        seed=request.seed,
        presence_penalty=request.presence_penalty,
        frequency_penalty=request.frequency_penalty,
        repetition_penalty=request.repetition_penalty or 1.0,
        logit_bias=request.logit_bias,
        logprobs=request.top_logprobs,
        stop=tuple(filter(None, stops)),
        stop_token_ids=frozenset(request.stop_token_ids).union(
            () if request.ignore_eos else prompt.stop_token_ids
        ),
        ignore_eos=request.ignore_eos,
        best_of=request.best_of,
        min_p=request.min_p,
        allowed_token_ids=tuple(request.allowed_token_ids or ()),
        bad_words=_list_banned_runs(request, model),
        logprob_token_ids=tuple(dict.fromkeys(request.logprob_token_ids)),
        prompt_logprobs=request.prompt_logprobs,
        include_stop=request.include_stop_str_in_output,
        # These clients line logprobs up with tokens. lm-evaluation-harness drops the last unread.
        scores_stop_token=request.return_token_ids or request.prompt_logprobs is not None,
        repetition=request.repetition,
        cache_salt=_make_salt(request.cache_salt, team),
    )
    if sampling.allowed_token_ids:
        check_something_is_allowed(sampling)
    return sampling


def _list_banned_runs(request: Request, model: Model) -> tuple[tuple[int, ...], ...]:
    if request.bad_words:
        return encode_bad_words(request, model.prompter)
    return () if "bad_words" in request.stated else model.checkpoint.defaults.banned


def _make_salt(stated: str, team: str) -> str:
    """Makes the salt that gives each team its own prefix cache.

    In a shared cache, a hit would show one team what another had asked."""
    salt = f"{team}\0\0{stated}" if team else stated
    # vLLM's cache connectors put the salt in file names and keys.
    return salt and hashlib.sha256(salt.encode()).hexdigest()


def derive_choice(generation: Generation, choice: int) -> Generation:
    """Choices differ from one another, and are the same every time."""
    if (seed := generation.sampling.seed) is None:
        return generation
    return replace(generation, sampling=replace(generation.sampling, seed=(seed + choice) % 2**63))
