"""What a prompt lets its reply hold."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field

from beamsplit.prompts.parsing.pairs import ArgumentTypes
from beamsplit.prompts.tools.dialects import DIALECTS, Dialect, Thinking


@dataclass(frozen=True, slots=True)
class Expected:
    dialect: Dialect = DIALECTS["generic"]
    names: frozenset[str] = frozenset()
    code: bool = False
    """Whether `python` is called with raw source code."""
    prefix: str = ""
    """The start of a call that the prompt already holds."""
    thinking: Thinking = "maybe"
    forced: bool = False
    calls_alone: bool = False
    types: Mapping[str, ArgumentTypes] = field(default_factory=dict)
    """Each tool's keys and their types, for a dialect that writes arguments as pairs."""
    answer_is_open: bool = False
    """Whether the prompt already holds the header of the answer."""
    decode: Callable[[Iterable[int]], str] | None = None
    """The model's decoder, for counting reasoning tokens."""
    continues: bool = False
    """Whether the prompt ends midway through the reasoning or answer, so that spaces count."""
    is_free: bool = True
    """Whether the reply may be free text, with no format and no forced call."""
    parallel: bool = True
    schemas: Mapping[str, str] = field(default_factory=dict)
    """Each tool's schema as JSON, to check a call that is written inside reasoning."""
