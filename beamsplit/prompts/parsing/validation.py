"""Checks arguments that no grammar has held to their schema, in a bounded time."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

import regex
from jsonschema import Draft202012Validator, ValidationError, validators
from referencing import Registry

# The client wrote the schema, and a reply is parsed on the event loop.
STEPS, STEPS_A_CHARACTER = 2000, 4
PATTERN_TIMEOUT_S = 0.1
Keyword = Callable[[Any, Any, Any, Any], Iterable[ValidationError] | None]


def fits(arguments: str, schema: str) -> bool:
    """Whether arguments fit `schema`, which is one that the grammar enforces.

    Arguments that take too long to check do not fit."""
    keywords: dict[str, Keyword] = dict(Draft202012Validator.VALIDATORS)
    keywords |= {"oneOf": keywords["anyOf"], "pattern": _check_pattern}
    if '"patternProperties"' in schema:  # These match with `re`, which cannot be interrupted.
        keywords |= dict.fromkeys(("patternProperties", "additionalProperties"), lambda *_: None)
    steps = iter(range(STEPS + STEPS_A_CHARACTER * len(arguments)))
    counted = {name: partial(_take_step, steps, keyword) for name, keyword in keywords.items()}
    validator = validators.extend(Draft202012Validator, counted)
    try:
        return bool(
            validator(json.loads(schema), registry=Registry()).is_valid(json.loads(arguments))
        )
    except Exception:  # Besides bad JSON and timeouts, jsonschema fails untyped on odd schemas.
        return False


def _take_step(steps: Iterator[int], keyword: Keyword, *arguments: Any) -> Any:
    if next(steps, None) is None:
        raise TimeoutError
    return keyword(*arguments)


def _check_pattern(_: Any, pattern: str, value: Any, __: Any) -> list[ValidationError]:
    is_sound = not isinstance(value, str) or regex.search(pattern, value, timeout=PATTERN_TIMEOUT_S)
    return [] if is_sound else [ValidationError("pattern")]
