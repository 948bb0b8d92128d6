"""What an engine declares about itself. Nothing outside its folder tests an engine's name."""

import pkgutil
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, get_args

from pydantic import BaseModel

Task = Literal["generate", "embed", "rerank"]
ALL_TASKS = frozenset(get_args(Task))
# Request fields that only an engine can act on, and that one written before them would ignore.
OPT_IN_FIELDS = frozenset(
    {
        "min_p",
        "allowed_token_ids",
        "bad_words",
        "prompt_logprobs",
        "logprob_token_ids",
        "cache_salt",
    }
)

# Every folder of `engines/` is an engine, and its spec.py can be imported without its library.
BUILT_IN_ENGINES = tuple(
    sorted(spec.parent.name for spec in Path(__file__).parent.glob("engines/*/spec.py"))
)


@dataclass(frozen=True)
class EngineSpec:
    path: str
    """Its class, as `module:Class`."""
    extra: str | None = None
    """The package that it needs, which is also the name of the extra that installs it."""
    unsupported: frozenset[str] = OPT_IN_FIELDS | {"best_of"}
    """Request fields that get a 400."""
    takes_token_ids: bool = True
    loads_weights: bool = True
    capacity: int | None = None
    """Replies that a replica runs at once, where the engine rather than the GPU bounds it."""
    arguments: type[BaseModel] | None = None
    """The schema of its `engine_args`, if it has one of its own."""
    tasks: frozenset[str] = frozenset({"generate"})
    takes_grammars: bool = True
    """Whether it enforces an llguidance grammar, rather than only a JSON schema or a regex."""
    resumes: bool = True
    """Whether it can continue a reply that another replica began."""
    takes_custom_models: bool = True
    """Whether it can run an architecture that a checkpoint format supplies."""
    batches_images: bool = True
    """Whether the model's processor sees a prompt's images together, rather than one by one."""
    reserves_gpus: bool = False
    """Whether a replica takes a GPU for each shard when the config does not say."""
    spans_nodes: bool = False
    """Whether it takes vLLM's `nnodes` and `node_rank`. On a later node, its constructor blocks."""
    picks_capacity: bool = False
    """Whether, with no `max_num_seqs`, it chooses how many replies to make at once."""
    sets_threads: bool = False
    """Whether, on a GPU, it tunes its own CPU threads unless OMP_NUM_THREADS is set."""
    check: str | None = None
    """A function, as `module:name`, that yields the mistakes in a model's settings."""
    check_checkpoint: str | None = None
    """A function, as `module:name`, that says why it cannot run a checkpoint that generates."""
    server: str | None = None
    """A context manager, as `module:name`, that keeps its server up for `beamsplit serve`."""
    pooling_path: str | None = None
    """Its class for a model that embeds or reranks, if that is not the one in `path`."""
    takes_adapters: bool = False
    fixes_lora_at_start: bool = False
    """Whether it takes adapters only if it started with one, or with `enable_lora`."""
    adapts_vision: bool = False
    """Whether it applies an adapter outside the language model too."""


def engine_spec(engine: str) -> EngineSpec:
    if engine not in BUILT_IN_ENGINES:
        return EngineSpec(engine, tasks=ALL_TASKS)
    spec: EngineSpec = pkgutil.resolve_name(f"beamsplit.engines.{engine}.spec:SPEC")
    return spec
