"""Tells from a config whether its checkpoint must be converted."""

from pathlib import Path
from typing import Any

from beamsplit.legacy.conversion import Conversion
from beamsplit.legacy.llava import OriginalLlava
from beamsplit.legacy.namo import Namo
from beamsplit.settings import ModelSettings


def conversion_for(
    settings: ModelSettings, source: Path, config: dict[str, Any]
) -> Conversion | None:
    for format_ in (OriginalLlava, Namo):
        if format_.recognises(config):
            return format_(settings, source, config)
    return None
