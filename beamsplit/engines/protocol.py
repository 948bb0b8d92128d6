"""What an engine must do, and how one is loaded."""

import importlib.util
import pkgutil
from collections.abc import AsyncGenerator, Sequence
from dataclasses import dataclass
from typing import Protocol

from beamsplit.capabilities import engine_spec
from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import ConfigError
from beamsplit.generation import Ask, Delta, Generation, PoolingInput, Vectors
from beamsplit.runtime.streams import pour

TOO_COMPLEX = "The schema or pattern is too complex to follow; simplify it."
# No GPU that is worth serving on prefills more slowly.
SLOWEST_GPU_TOKENS_PER_S = 300


@dataclass(frozen=True, slots=True)
class EngineLoad:
    """How busy an engine is, for autoscaling."""

    queued_tokens: int = 0
    """The prompt tokens of the requests that still wait for their first token."""
    kv_cache_usage: float = 0.0
    """The share of the KV cache that running requests hold, from 0 to 1. A cached prefix that
    could be evicted counts as free, and a cache with no fixed size reports 0."""


@dataclass(slots=True)
class CacheSize:
    """How many tokens an engine's KV cache holds. 0 is unknown."""

    running_tokens: int = 0
    """For the replies that are running."""
    kept_tokens: int = 0
    """As prefixes for later prompts, with any RAM that it offloads to. It may be learnt late."""


class Engine(Protocol):
    """Makes replies for one model. Only the methods below are required.

    One that shortens the context to fit its memory also has `max_model_len`.
    One that knows how busy it is also has `load`, a property that gives an `EngineLoad` at once.
    One that takes adapters also has `adapters`, its `LoadedAdapters`, and `failed_adapters`, the
    cause for each that it could not use as it started.
    One that decides how many replies it makes at once also has that number as `capacity`.
    One whose KV cache has a fixed size also has `cache_size`, a `CacheSize`.
    One that has processes of its own also has `shutdown()`, which ends them and may block.
    One that runs in steps may have `steps`, a number that changes with each, and
    `estimate_step_s(tokens)`, the longest that a step may take while those prompt tokens wait.
    With them, a hang is told from a prefill sooner. One that only calls another server may set
    `is_remote`, so that its replica is not replaced when that server hangs.
    One that gets its tokens in batches may also have `write_reply`, an `Ask`. A replica then calls
    that in place of `generate`, and no task has to wake for each token.
    """

    def __init__(self, checkpoint: Checkpoint) -> None:
        """Load the model. This may block, and runs off the event loop."""

    def generate(self, generation: Generation) -> AsyncGenerator[Delta]:
        """Yield one reply, ending with a `finish_reason`. Closing the generator aborts it."""

    async def check_health(self) -> None:
        """Raise `ReplicaLost` if only a new process can serve again."""


class PoolingEngine(Protocol):
    """For a model that embeds or reranks, an engine has this in place of `generate`."""

    async def pool(self, inputs: Sequence[PoolingInput]) -> Vectors:
        """A row for each input: its vector before normalisation, or its one logit."""


def make_ask(engine: Engine) -> Ask:
    own: Ask | None = getattr(engine, "write_reply", None)
    return own or (lambda generation, sink: pour(engine.generate(generation), sink))


def require_installed(engine: str) -> None:
    extra = engine_spec(engine).extra
    if extra and importlib.util.find_spec(extra) is None:
        raise ConfigError(
            f"engine {engine!r} is not installed. Run `pip install '.[{extra}]'` in Beamsplit's "
            "checkout, or choose the transformers engine"
        )


def load_engine(checkpoint: Checkpoint) -> Engine:
    name, spec = checkpoint.settings.engine, checkpoint.settings.spec
    path = spec.path if checkpoint.task == "generate" else spec.pooling_path or spec.path
    require_installed(name)
    try:
        engine_class: type[Engine] = pkgutil.resolve_name(path)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"engine {name!r} cannot be imported: {error}") from error
    return engine_class(checkpoint)
