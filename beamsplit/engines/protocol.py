"""What an engine must do, and what is known of each built-in one without importing it."""

import importlib.util
import pkgutil
from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Protocol

from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import ConfigError
from beamsplit.generation import Delta, Generation

TOO_COMPLEX = "The schema or pattern is too complex to follow; simplify it."


class Engine(Protocol):
    def __init__(self, checkpoint: Checkpoint) -> None:
        """Load the model. This may block, and runs off the event loop."""

    def generate(self, generation: Generation) -> AsyncGenerator[Delta]:
        """Yield one reply, ending with a `finish_reason`. Closing the generator aborts it."""

    async def check_health(self) -> None:
        """Raise `ReplicaLost` if only a new process can serve again."""


@dataclass(frozen=True)
class EngineSpec:
    path: str
    extra: str | None = None
    """The package that it needs, which is also the name of the extra that installs it."""
    unsupported: frozenset[str] = frozenset({"best_of"})
    """Request fields that get a 400."""
    takes_token_ids: bool = True
    loads_weights: bool = True
    capacity: int | None = None
    """Replies that a replica runs at once, where the engine rather than the GPU bounds it."""


BUILT_IN = {
    "vllm": EngineSpec("beamsplit.engines.vllm.engine:VllmEngine", extra="vllm"),
    "transformers": EngineSpec(
        "beamsplit.engines.transformers.engine:TransformersEngine", capacity=8
    ),
    "tgi": EngineSpec(
        "beamsplit.engines.tgi.engine:TgiEngine",
        unsupported=frozenset({"presence_penalty", "logit_bias", "min_tokens", "ignore_eos"}),
        takes_token_ids=False,
        loads_weights=False,
    ),
}


def engine_spec(engine: str) -> EngineSpec:
    return BUILT_IN.get(engine) or EngineSpec(engine)


def require_installed(engine: str) -> None:
    extra = engine_spec(engine).extra
    if extra and importlib.util.find_spec(extra) is None:
        raise ConfigError(
            f"engine {engine!r} is not installed. Run `pip install '.[{extra}]'` in Beamsplit's "
            "checkout, or choose the transformers engine"
        )


def load_engine(checkpoint: Checkpoint) -> Engine:
    name = checkpoint.settings.engine
    require_installed(name)
    try:
        engine_class: type[Engine] = pkgutil.resolve_name(engine_spec(name).path)
    except (ImportError, AttributeError) as error:
        raise ConfigError(f"engine {name!r} cannot be imported: {error}") from error
    return engine_class(checkpoint)
