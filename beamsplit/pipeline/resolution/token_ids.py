"""Refuses token ids on a route whose models would read them as different tokens."""

import asyncio
from collections.abc import Collection, Mapping, Sequence

from beamsplit.conversation import Conversation
from beamsplit.errors import InvalidRequest
from beamsplit.pipeline.catalogue import Catalogue
from beamsplit.pipeline.models import Model
from beamsplit.pipeline.request import Request
from beamsplit.pipeline.resolution.names import Names

IdsByField = Mapping[str, Collection[int]]


def collect_token_ids(request: Request) -> IdsByField:
    prompts = () if isinstance(request.prompt, Conversation) else request.prompt
    return {
        **{f"prompt[{n}]": raw for n, raw in enumerate(prompts) if not isinstance(raw, str)},
        "input_ids": request.input_ids or (),
        "logit_bias": request.logit_bias,
        "stop_token_ids": request.stop_token_ids,
        "allowed_token_ids": request.allowed_token_ids or (),
        "logprob_token_ids": request.logprob_token_ids,
    }


async def require_same_tokens(
    catalogue: Catalogue, names: Names, requested: str, fields: IdsByField
) -> None:
    """Refuses ids that differ between models. The client cannot know which will read them."""
    if (route := names.route_of(requested)) and any(fields.values()):
        used = [target.model for target in route.targets if target.weight] + [*route.fallbacks]
        loaded = [await catalogue.peek(names.name_of(name)) for name in used]
        models = [model for model in loaded if isinstance(model, Model)]
        await asyncio.to_thread(_compare, route.name, models, fields)


def _compare(route: str, models: Sequence[Model], fields: IdsByField) -> None:
    checked: set[int] = set()
    for field, token_ids in fields.items():
        checked.update(new := sorted(set(token_ids) - checked))
        for token_id in new:
            if len({_look_up_token(model, token_id) for model in models}) > 1:
                names = ", ".join(model.name for model in models)
                raise InvalidRequest(
                    f"{field} has the token id {token_id:,}, which the models of route {route!r} "
                    f"read as different tokens. Send token ids to one of them by name: {names}.",
                    field,
                )


def _look_up_token(model: Model, token_id: int) -> object:
    if not 0 <= token_id < model.checkpoint.vocab_size:
        return None
    return model.checkpoint.tokenizer.convert_ids_to_tokens(token_id)
