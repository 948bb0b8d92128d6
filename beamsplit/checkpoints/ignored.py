"""Puts in words what a checkpoint's files say and Beamsplit does not do.

Each reader lists the keys that it honours or that cannot change a result. Every other key is named,
so one that a newer library adds is named too.
"""

from collections.abc import Container, Iterator, Mapping
from typing import Any

from beamsplit.errors import quote


def describe_ignored(file: str, key: str, value: Any, reason: str = "") -> str:
    return f"{file} sets {key} to {quote(value)}, which is ignored{reason and ': '}{reason}"


def name_unread_keys(
    file: str, stated: Mapping[str, Any], known: Container[str], reason: str = ""
) -> Iterator[str]:
    """Libraries save the options that are off too: false, 0 and empty values ask for nothing."""
    for key, value in stated.items():
        if key not in known and (value or (value == 0 and key.endswith("_id"))):
            yield describe_ignored(file, key, value, reason)
