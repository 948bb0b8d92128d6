"""Fills in what a request leaves unsaid. Precedence: the request, the config, the checkpoint."""

from dataclasses import replace

from beamsplit.conversation import Conversation
from beamsplit.pipeline.models import Model
from beamsplit.pipeline.request import UNSET, Request

# Tools and formats choose a reply's tokens, and where it ends.
NOT_WITH_A_FORMAT = ("min_tokens", "ignore_eos", "allowed_token_ids")


def apply_defaults(request: Request, model: Model) -> Request:
    """Fills in the model's defaults, except those that conflict with what the request sets."""
    if not (defaults := model.checkpoint.defaults.fields):
        return request
    unfit = _list_unfit(request)
    filled = {
        name: value
        for name, value in defaults.items()
        if name not in request.stated
        and name not in unfit
        and getattr(request, name) in (getattr(UNSET, name), [])
    }
    # Completions have a limit of 16 tokens, which only the request or the operator changes.
    is_raw = not isinstance(request.prompt, Conversation)
    if (
        is_raw
        and model.checkpoint.settings.sampling.max_tokens
        and "max_tokens" not in request.stated
    ):
        filled["max_tokens"] = None
    return replace(request, **filled)


def _list_unfit(request: Request) -> list[str]:
    # A default length is lowered to the room in the context, so `settle` applies it.
    unfit, prompt = ["max_tokens"], request.prompt
    if isinstance(prompt, Conversation):
        has_tools = prompt.tool_choice != "none" and (prompt.tools or prompt.code_interpreter)
        has_format = bool(has_tools or prompt.output)
    else:
        has_format = request.raw_output is not None
    if has_format:
        unfit += NOT_WITH_A_FORMAT
    if request.top_logprobs is not None or request.prompt_logprobs is not None:
        unfit.append("thinking_token_budget")
    if request.stream:
        unfit.append("best_of")
    return unfit
