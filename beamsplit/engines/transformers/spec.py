"""What the transformers engine can do, and its `engine_args`."""

from typing import Annotated, Any, Literal

from pydantic import Field, PositiveInt

from beamsplit.capabilities import EngineSpec
from beamsplit.settings import Section


class TransformersArgs(Section):
    max_model_len: PositiveInt | None = None
    max_num_seqs: PositiveInt | None = None
    mm_processor_kwargs: dict[str, Any] = {}
    device: Annotated[str, Field(pattern=r"^(auto|cpu|mps|cuda(:\d+)?)$")] = "auto"
    dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto"
    attn_implementation: str | None = None
    load_in_8bit: bool = False
    threads: PositiveInt | None = None


SPEC = EngineSpec(
    "beamsplit.engines.transformers.engine:TransformersEngine",
    arguments=TransformersArgs,
    capacity=8,
)
