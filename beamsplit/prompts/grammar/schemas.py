"""Checks a client's JSON schema against the limits, and turns it into one that compiles."""

import json
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache
from itertools import count
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer

from beamsplit.errors import InvalidRequest, quote
from beamsplit.prompts.grammar.repeats import MAX_SPELT_OUT, TOO_LONG, find_repeat_error
from beamsplit.prompts.grammar.rewriting.keywords import normalise
from beamsplit.prompts.grammar.rewriting.references import Schema, resolve
from beamsplit.prompts.grammar.rewriting.references import list_subschemas as list_subschemas
from beamsplit.prompts.grammar.rewriting.relaxing import relax
from beamsplit.prompts.tokens import check_unicode

MAX_BYTES = 256 * 1024
MAX_DEPTH = 64
MAX_VALUES = 50_000
MAX_CHOICES = 400
"""Wider schemas compile, but overflow llguidance's parser in the middle of a reply."""
MAX_COUNTED = 20_000
"""llguidance 1.7 writes a rule for every item that a bound counts, until memory runs out."""
SIZES = ("minItems", "maxItems", "minProperties", "maxProperties")

# Free white space lets a weak model pad for ever, and llguidance 1.7 cannot bound it.
SPACING = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
BYTES = LLTokenizer("byte")


def check_size(value: Any, param: str) -> None:
    """Refuses JSON that is too deep or too large to walk or to compile."""
    level, values = [value], 0
    for _ in range(MAX_DEPTH):
        nested = [v.values() if isinstance(v, Mapping) else v for v in level if _is_nested(v)]
        values += sum(map(len, nested))
        if values > MAX_VALUES:
            raise InvalidRequest(f"{param} holds more than the limit of {MAX_VALUES} values", param)
        level = [item for items in nested for item in items]
        if not level:
            return
    raise InvalidRequest(f"{param} is nested deeper than the limit of {MAX_DEPTH} levels", param)


def check_and_dump(schema: Schema, param: str) -> str:
    """Checks that a schema is within limits and refers only to itself, and returns it as JSON."""
    check_size(schema, param)
    try:
        text = json.dumps(schema, ensure_ascii=False, allow_nan=False)
    except ValueError:
        raise InvalidRequest(f"{param} holds a number that JSON cannot", param) from None
    check_unicode(text, param)
    if (size := len(text.encode())) > MAX_BYTES:
        raise InvalidRequest(f"{param} takes {size} bytes; the limit is {MAX_BYTES}", param)
    for node in list_subschemas(schema) if 'ef": ' in text else ():
        for key in ("$ref", "$dynamicRef"):
            if isinstance(ref := node.get(key), str) and not ref.startswith("#"):
                raise InvalidRequest(
                    f"{param} has the remote {key} {quote(ref)}, which is never fetched; "
                    "put the definition under $defs and refer to it as '#/$defs/NAME'",
                    param,
                )
    return text


@lru_cache(maxsize=512)
def make_enforceable(text: str, strict: bool) -> str:
    """Returns the closest schema that llguidance compiles. Raises ValueError if a strict one
    fails."""
    schema = json.loads(text)
    normalise(schema, strict)
    _limit_bounds(schema, strict)
    options = (
        _make_options() if strict else _make_options() | {"lenient": True, "coerce_one_of": True}
    )

    def error_of(node: Schema) -> str | None:
        text = json.dumps({**node, "x-guidance": options})
        return _find_width_error(node) or find_grammar_error(
            LLMatcher.grammar_from_json_schema(text)
        )

    if error := error_of(schema):
        if strict:
            raise ValueError(error.replace("regex parse error", "pattern"))
        relax(schema, error_of)
    return json.dumps(schema | {"x-guidance": options})


def refuse_strict(owner: str, error: ValueError, param: str) -> InvalidRequest:
    problem = f"the strict schema of {owner} cannot be enforced ({error})"
    return InvalidRequest(f"{problem}; change that keyword, or set strict to false", param)


def _limit_bounds(schema: Schema, strict: bool) -> None:
    """Removes the largest bounds on the sizes of arrays and objects, if they add up to too much."""
    bounds = [
        (n, key) for n in list_subschemas(schema) for key in SIZES if isinstance(n.get(key), int)
    ]
    total = 0
    for node, key in sorted(bounds, key=lambda bound: bound[0][bound[1]]):
        if (total := total + max(node[key], 0)) > MAX_COUNTED:
            if strict:
                raise ValueError(f"{key} is {node[key]}; such bounds may add up to {MAX_COUNTED}")
            del node[key]


def _find_width_error(schema: Schema) -> str | None:
    for node in list_subschemas(schema):
        for key in ("properties", "required", "anyOf", "oneOf"):
            if _is_nested(node.get(key)) and len(node[key]) > MAX_CHOICES:
                return f"{key} has {len(node[key])} entries; the limit is {MAX_CHOICES}"
        if isinstance(regex := node.get("pattern"), str) and (error := find_repeat_error(regex)):
            return f"pattern: {error}"
    return None


@cache
def _make_options() -> dict[str, Any]:
    """Lets a model escape any character, if this llguidance can: 1.7 refuses the option."""
    options = SPACING | {"json_allow_general_unicode_escapes": True}
    trial = LLMatcher.grammar_from_json_schema({"x-guidance": options})
    return SPACING if find_grammar_error(trial) else options


def find_grammar_error(grammar: str) -> str | None:
    """Says why a grammar without token ids cannot even start, or returns None.

    llguidance releases the GIL meanwhile."""
    limits = LLParserLimits(verbose_errors=False, precompute_large_lexemes=False)
    matcher = LLMatcher(BYTES, grammar, log_level=0, limits=limits)
    matcher.compute_bitmask()
    if error := matcher.get_error():
        return shorten(error)
    return TOO_LONG if len(matcher.compute_ff_bytes()) > MAX_SPELT_OUT else None


def shorten(error: str) -> str:
    return " ".join(error[:2000].split())[:300]


def inline_refs(root: Schema, param: str) -> Schema:
    """Returns a copy with each `$ref` replaced by its target, except those that lead back to
    themselves."""
    copied = count()

    def inline(node: Any, within: tuple[str, ...], depth: int) -> Any:
        if next(copied) > MAX_VALUES or depth > MAX_DEPTH:
            raise InvalidRequest(
                f"with its $refs written out, {param} exceeds the limit of {MAX_VALUES} values "
                f"or of {MAX_DEPTH} levels",
                param,
            )
        if isinstance(node, list):
            return [inline(item, within, depth + 1) for item in node]
        if not isinstance(node, Mapping):
            return node
        ref = node.get("$ref")
        target = resolve(root, ref) if isinstance(ref, str) and ref not in within else None
        if target and isinstance(target, Mapping):
            others = {key: item for key, item in node.items() if key != "$ref"}
            return inline({**target, **others}, (*within, str(ref)), depth + 1)
        return {key: inline(item, within, depth + 1) for key, item in node.items()}

    inlined: Schema = inline(root, ("#",), 0)
    # A long description that many references share counts each time.
    if sum(map(len, list_strings(inlined))) > 4 * MAX_BYTES:
        raise InvalidRequest(
            f"with its $refs written out, {param} exceeds the limit of {4 * MAX_BYTES} bytes", param
        )
    return inlined


def list_strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif _is_nested(value):
        for item in [*value, *value.values()] if isinstance(value, Mapping) else value:
            yield from list_strings(item)


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict | list | tuple)
