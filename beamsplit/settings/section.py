"""What every block of settings shares, and how its faults are put in words."""

import difflib
from typing import Annotated, Any, TypeVar

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError, model_validator

from beamsplit.errors import ConfigError, quote

MIB = 1024 * 1024
ModelName = Annotated[str, Field(pattern=r"^[A-Za-z0-9][\w.-]*$")]
Block = TypeVar("Block", bound=BaseModel)


def suggest(word: str, known: list[str], otherwise: str = "") -> str:
    near = difflib.get_close_matches(word, known, n=1)
    return f"did you mean {near[0]!r}?" if near else otherwise or f"use one of: {', '.join(known)}"


class Section(BaseModel):
    """A block of settings that refuses a key it does not know."""

    model_config = ConfigDict(frozen=True, extra="forbid", coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, values: Any) -> Any:
        if not isinstance(values, dict):
            return values
        for key in values:
            if key not in cls.model_fields:
                hint = suggest(str(key), list(cls.model_fields))
                raise ValueError(f"unknown key {key!r}; {hint}")
        # YAML reads a key with nothing after it as null.
        return {key: value for key, value in values.items() if value is not None}


class Resources(Section):
    """What one replica reserves from Ray."""

    cpus: float = Field(default=1, ge=0)
    memory_bytes: PositiveInt | None = None
    node_labels: dict[str, str] = {}


def validate(schema: type[Block], values: object, root: str) -> Block:
    try:
        return schema.model_validate(values)
    except ValidationError as error:
        raise ConfigError(describe(error, root)) from None


def describe(error: ValidationError, root: str) -> str:
    """Writes one line for each fault, led by the path of its key."""
    faults = error.errors()
    # A list whose only item is wrong is reported as too short as well.
    faults = [fault for fault in faults if fault["type"] != "too_short"] or faults
    lines = []
    for fault in faults:
        path = "".join(f"[{s}]" if isinstance(s, int) else f".{s}" for s in fault["loc"])
        explained = fault["type"] in ("missing", "value_error")
        got = "" if explained else f"; got {quote(fault['input'])}"
        message = fault["msg"].removeprefix("Value error, ")
        lines.append(f"{(root + path).lstrip('.')}: {message}{got}")
    return "\n".join(lines)
