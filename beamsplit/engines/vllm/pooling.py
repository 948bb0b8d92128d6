"""The vLLM engine for embedding and reranking. Its scheduler batches the inputs of all requests."""

import asyncio
import uuid
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from vllm.pooling_params import PoolingParams

from beamsplit.engines.vllm.base import VllmBase
from beamsplit.engines.vllm.internals import token_type_arguments
from beamsplit.generation import PoolingInput, Vectors


class VllmPoolingEngine(VllmBase):
    async def pool(self, inputs: Sequence[PoolingInput]) -> Vectors:
        with self._asking(sum(item.tokens for item in inputs)):
            return np.stack(await asyncio.gather(*map(self._pool_one, inputs)))

    async def _pool_one(self, item: PoolingInput) -> Vectors:
        (prompt,) = await self._llm.renderer.render_cmpl_async([_prompt(item)])
        params = PoolingParams(
            task="classify" if self._checkpoint.task == "rerank" else "embed",
            # The ingress normalises, or takes the sigmoid, in one way for every engine.
            use_activation=False,
            extra_kwargs=token_type_arguments(item.token_types),
        )
        outputs = [output async for output in self._llm.encode(prompt, params, uuid.uuid4().hex)]
        vector: Vectors = outputs[-1].outputs.data.float().numpy()
        return vector


def _prompt(item: PoolingInput) -> Any:
    prompt: dict[str, Any] = {"prompt_token_ids": list(item.token_ids)}
    if item.image:
        prompt["multi_modal_data"] = {"image": [Image.fromarray(item.image.pixels)]}
        prompt["multi_modal_uuids"] = {"image": [item.image.digest]}
    return prompt
