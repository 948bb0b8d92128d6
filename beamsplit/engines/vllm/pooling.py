"""The vLLM engine for embedding and reranking. Its scheduler batches the inputs of all requests."""

import asyncio
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from vllm.pooling_params import PoolingParams

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.protocol import EngineLoad
from beamsplit.engines.vllm.engine import start_llm
from beamsplit.engines.vllm.errors import ENGINE_DIED, VLLM_ERRORS, translated
from beamsplit.engines.vllm.internals import token_type_arguments
from beamsplit.engines.vllm.load import LoadMeter
from beamsplit.engines.vllm.root_cause import root_cause_raised
from beamsplit.errors import ReplicaLost
from beamsplit.generation import PoolingInput, Vectors


class VllmPoolingEngine:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._reranks = checkpoint.task == "rerank"
        self._meter = LoadMeter()
        with root_cause_raised():
            self._llm = start_llm(checkpoint, self._meter)

    @property
    def load(self) -> EngineLoad:
        return self._meter.load

    async def pool(self, inputs: Sequence[PoolingInput]) -> Vectors:
        dequeue = self._meter.enqueue(sum(item.tokens for item in inputs))
        try:
            return np.stack(await asyncio.gather(*map(self._pool_one, inputs)))
        except VLLM_ERRORS as error:
            raise translated(error) from None
        finally:
            dequeue()

    async def check_health(self) -> None:
        if self._llm.errored:
            raise ReplicaLost(ENGINE_DIED)

    async def _pool_one(self, item: PoolingInput) -> Vectors:
        (prompt,) = await self._llm.renderer.render_cmpl_async([_prompt(item)])
        params = PoolingParams(
            task="classify" if self._reranks else "embed",
            # The ingress normalises, or takes the sigmoid, in one way for every engine.
            use_activation=False,
            extra_kwargs=token_type_arguments(item.token_types),
        )
        outputs = [output async for output in self._llm.encode(prompt, params, uuid.uuid4().hex)]
        vector: Vectors = outputs[-1].outputs.data.float().numpy()
        return vector

    def __del__(self) -> None:
        if hasattr(self, "_llm"):
            self._llm.shutdown()


def _prompt(item: PoolingInput) -> Any:
    prompt: dict[str, Any] = {"prompt_token_ids": list(item.token_ids)}
    if item.image:
        prompt["multi_modal_data"] = {"image": [Image.fromarray(item.image.pixels)]}
        prompt["multi_modal_uuids"] = {"image": [item.image.digest]}
    return prompt
