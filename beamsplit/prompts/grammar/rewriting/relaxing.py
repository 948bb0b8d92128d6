"""Finds the keywords that keep a schema from compiling, and removes only those."""

import json
from collections import deque
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from beamsplit.prompts.grammar.rewriting.keywords import ANNOTATIONS, Node
from beamsplit.prompts.grammar.rewriting.references import DATA, SCHEMA_MAPS, list_subschemas

Compiler = Callable[[Node], str | None]
"""Gives the reason why a schema does not compile, or None if it does."""

MAX_SUBSCHEMA_TRIALS = 4000
MAX_HALVING_TRIALS = 64
# Each value applies to whatever its key does not list. If the key is removed, the value must go
# too, or it would forbid too much.
DEPENDENTS = {
    "properties": "additionalProperties",
    "patternProperties": "additionalProperties",
    "prefixItems": "items",
}


def relax(schema: Node, error_of: Compiler) -> None:
    """Changes `schema` in place. Most faults show in a subschema alone, which is quick to try."""
    trial = cache(lambda text: error_of(json.loads(text)))

    def error_alone(node: Node) -> str | None:
        if trial.cache_info().misses >= MAX_SUBSCHEMA_TRIALS:
            return None
        error = trial(json.dumps(_drop_subschemas(node)))
        # A subschema that nothing fits does no harm where its value is optional.
        return None if error is None or error.startswith("Unsatisfiable") else error

    for node in list(list_subschemas(schema)):
        if error_alone(node):
            _keep_what_compiles([node], partial(error_alone, node))
    if error_of(schema):
        _keep_what_compiles(list(list_subschemas(schema)), lambda: error_of(schema))


def _drop_subschemas(node: Node) -> Node:
    def emptied(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(emptied, value))
        return {} if isinstance(value, dict) else value

    alone = {}
    for key, value in node.items():
        if key in SCHEMA_MAPS and isinstance(value, dict):
            alone[key] = {name: emptied(item) for name, item in value.items()}
        elif key not in ANNOTATIONS and not (key == "$ref" and isinstance(value, str)):
            alone[key] = value if key in DATA else emptied(value)
    return alone


def _keep_what_compiles(nodes: list[Node], error: Callable[[], str | None]) -> None:
    """Takes every keyword out, then puts them back in halves, leaving out each one that fails."""
    keywords = [
        (node, key, node.pop(key))
        for node in nodes
        for key in sorted(node.keys() - ANNOTATIONS - {"$defs", "definitions"}, key=_rank)
    ]
    pending, trials = deque([keywords]), 0
    while pending and trials < MAX_HALVING_TRIALS:
        group, trials = pending.popleft(), trials + 1
        for node, key, value in group:
            node[key] = value
        if error():
            for node, key, _ in group:
                del node[key]
            if half := len(group) // 2:
                pending.extendleft([group[half:], group[:half]])
    for node, key, _ in keywords:
        if key not in node and key in DEPENDENTS:
            node.pop(DEPENDENTS[key], None)


def _rank(key: str) -> tuple[bool, bool, str]:
    """Orders keywords. Of two keywords that conflict, the earlier one stays."""
    return key != "type", key in DEPENDENTS.values(), key
