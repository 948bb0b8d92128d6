"""What the transformers engine can do, and its `engine_args`."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import Field, NonNegativeInt, PositiveInt

from beamsplit.capabilities import ALL_TASKS, EngineSpec
from beamsplit.checkpoint import Checkpoint
from beamsplit.settings import MIB, ModelSettings, Section

CAPACITY = 8


class TransformersArgs(Section):
    max_model_len: PositiveInt | None = None
    max_num_seqs: PositiveInt | None = None
    mm_processor_kwargs: dict[str, Any] = {}
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    attn_implementation: str | None = None
    load_in_8bit: bool = False
    threads: PositiveInt | None = None
    prefix_cache_bytes: NonNegativeInt = 1024 * MIB


def mistakes(model: ModelSettings) -> Iterator[str]:
    device, gpus = model.engine_args.get("device", "auto"), model.gpus
    if gpus and device in ("cpu", "mps"):
        yield f"resources.gpus is {gpus:g}, but engine_args.device is {device!r}; remove one"
    if 0 < gpus <= int(device.partition(":")[2] or 0):
        yield (
            f"engine_args.device is {device!r}, but the replica sees only the {gpus:g} of "
            "resources.gpus, numbered from 0; use 'cuda'"
        )


def find_problem(checkpoint: Checkpoint) -> str | None:
    if checkpoint.has_transformers_code:
        return None
    return "transformers has no class for it; use the vllm engine, or set trust_remote_code"


SPEC = EngineSpec(
    "beamsplit.engines.transformers.engine:TransformersEngine",
    arguments=TransformersArgs,
    unsupported=frozenset({"best_of"}),
    tasks=ALL_TASKS,
    pooling_path="beamsplit.engines.transformers.pooling.engine:TransformersPoolingEngine",
    capacity=CAPACITY,
    takes_adapters=True,
    adapts_vision=True,
    check_checkpoint=f"{__name__}:find_problem",
    check=f"{__name__}:mistakes",
)
