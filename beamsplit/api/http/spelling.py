"""Refuses a field that is one slip from a known one, since ignoring it would change the reply."""

from functools import cache, lru_cache
from itertools import islice, takewhile
from typing import Any

from pydantic import AliasChoices, BaseModel, ValidationError, model_validator
from pydantic_core import PydanticCustomError

NOT_SLIPS = frozenset(
    {
        *("models", "top_a"),  # OpenRouter
        "typ_p",  # llama.cpp
        "speed",  # Anthropic
        "mode",  # text-generation-webui
        *("top_h", "top_n"),  # transformers and Cohere
        "reasoningEffort",  # the Vercel AI SDK passes on its own options
    }
)
"""Other servers' real fields that are one slip from ours."""
BOOKKEEPING = frozenset(
    {"request_id", "metadata", "client_metadata", "safety_identifier", "prompt_cache_key"}
)
"""A reply is the same without these, so a slip in one does no harm."""
SHORTEST_NAME, LONGEST_NAME = 4, 64
# Each costs a comparison with every known name, and a body may hold thousands.
MOST_CHECKED = 64


class SpellChecked(BaseModel):
    """An object of options. Unknown fields that are near no known one are still ignored."""

    @model_validator(mode="before")
    @classmethod
    def _refuse_slips(cls, values: Any) -> Any:
        known = list_declared_names(cls)
        if not isinstance(values, dict) or known.issuperset(values):
            return values
        for key in islice((key for key in values if key not in known), MOST_CHECKED):
            if values[key] is None or len(key) > LONGEST_NAME or key in NOT_SLIPS:
                continue
            meant = _guess_name(key, known)
            # Some clients send a field in camel case as well as under its real name.
            if meant and not (meant in values and _keep_letters(key) == _keep_letters(meant)):
                fault = PydanticCustomError("slip", f"there is no such field, but there is {meant}")
                raise ValidationError.from_exception_data(
                    cls.__name__, [{"type": fault, "loc": (key,), "input": values[key]}]
                )
        return values


@cache
def list_declared_names(model: type[BaseModel]) -> frozenset[str]:
    names: list[Any] = []
    for name, field in model.model_fields.items():
        alias = field.validation_alias
        names += alias.choices if isinstance(alias, AliasChoices) else [alias or name]
    return frozenset(names)


@lru_cache(4096)
def _guess_name(key: str, known: frozenset[str]) -> str | None:
    typed = _keep_letters(key)
    names = sorted(name for name in known - BOOKKEEPING if len(name) >= SHORTEST_NAME)
    near = [name for name in names if _is_within_one_slip(typed, _keep_letters(name))]
    return min(near, key=lambda name: _keep_letters(name) != typed, default=None)


def _keep_letters(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _is_within_one_slip(first: str, second: str) -> bool:
    """Whether two names differ by at most one slip.

    A slip is one letter added, dropped or changed, or two neighbours swapped."""
    same = sum(takewhile(bool, map(str.__eq__, first, second)))
    a, b = first[same:], second[same:]
    return a[1:] in (b, b[1:]) or a == b[1:] or (a[:2] == b[1::-1] and a[2:] == b[2:])
