"""Applies the fields of a request that change its prompt once that is built."""

from dataclasses import replace
from typing import get_args

from beamsplit.errors import InvalidRequest
from beamsplit.generation import MediaKind
from beamsplit.pipeline.models import Model
from beamsplit.pipeline.request import Request
from beamsplit.pipeline.sampling import check_token_ids
from beamsplit.prompts.prompter import Prompt


def changes_tokens(request: Request) -> bool:
    return bool(request.input_ids or request.add_special_tokens or request.truncate_prompt_tokens)


def apply_prompt_fields(prompt: Prompt, request: Request, model: Model, context: int) -> Prompt:
    """Applies the request's fields that change the prompt.

    It blocks if the request `changes_tokens`."""
    if request.skip_special_tokens is False:
        prompt = replace(prompt, visible_token_ids=model.checkpoint.marker_ids)
    elif request.skip_special_tokens and prompt.raw:
        # A chat's markers stay, because its parser reads and removes them.
        prompt = replace(prompt, visible_token_ids=frozenset())
    if not changes_tokens(request):
        return prompt
    for field in ("input_ids", "truncate_prompt_tokens"):
        if prompt.media_parts and getattr(request, field):
            raise InvalidRequest(f"{field} cannot be used with images or video.", field)
    ids = prompt.token_ids
    if request.input_ids:
        ids = _check_ids(tuple(request.input_ids), model)
    elif request.add_special_tokens and not prompt.raw:
        ids = (*model.prompter.encode(""), *ids)
    ids = _truncate(ids, request, context)
    if ids == prompt.token_ids:
        return prompt
    return replace(prompt, token_ids=ids, text=model.prompter.decode(ids))


def _check_ids(ids: tuple[int, ...], model: Model) -> tuple[int, ...]:
    check_token_ids(ids, model, "input_ids")
    for kind in get_args(MediaKind):
        if model.checkpoint.placeholder_id(kind) in ids:
            raise InvalidRequest(f"input_ids holds the {kind} placeholder.", "input_ids")
    return ids


def _truncate(ids: tuple[int, ...], request: Request, context: int) -> tuple[int, ...]:
    if (kept := request.truncate_prompt_tokens) == -1:
        kept = context - (request.max_tokens or 1)
    # If the reply alone fills the context, the context's own error says so.
    if kept is None or kept < 1:
        return ids
    return ids[-kept:] if request.truncation_side == "left" else ids[:kept]
