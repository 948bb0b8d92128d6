"""The vLLM engine for embedding and reranking. Its scheduler batches the inputs of all requests."""

import asyncio
import uuid
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image
from vllm.outputs import PoolingRequestOutput
from vllm.pooling_params import PoolingParams

from beamsplit.engines.vllm.base import VllmBase
from beamsplit.engines.vllm.internals import build_token_type_arguments
from beamsplit.errors import ApiError
from beamsplit.generation import PoolingInput, Vectors


class VllmPoolingEngine(VllmBase):
    async def pool(self, inputs: Sequence[PoolingInput]) -> Vectors:
        with self._track_call(sum(item.tokens for item in inputs)):
            return np.stack(await asyncio.gather(*map(self._pool_one, inputs)))

    async def _pool_one(self, item: PoolingInput) -> Vectors:
        output = await self._encode(item)
        # A request that was abandoned early leaves its image marked as sent. The next one with
        # that image fails, and that clears the mark.
        if output.error and output.error.retryable:
            output = await self._encode(item)
        if output.error:
            raise ApiError(f"vLLM could not encode an input ({output.error.code}).")
        vector: Vectors = output.outputs.data.float().numpy()
        return vector

    async def _encode(self, item: PoolingInput) -> PoolingRequestOutput[Any]:
        prompt = await self._render(_make_prompt(self._unpad(item)), bool(item.image))
        params = PoolingParams(
            task="classify" if self._checkpoint.task == "rerank" else "embed",
            # The ingress normalises, or takes the sigmoid, in one way for every engine.
            use_activation=False,
            extra_kwargs=build_token_type_arguments(item.token_types),
        )
        outputs = [output async for output in self._llm.encode(prompt, params, uuid.uuid4().hex)]
        return outputs[-1]

    def _unpad(self, item: PoolingInput) -> PoolingInput:
        """Drops padding tokens from an input's end.

        In transformers, a decoder classifies by its last token that is not the padding token."""
        checkpoint, ids = self._checkpoint, item.token_ids
        if checkpoint.task != "rerank" or checkpoint.pooling.answers:
            return item
        pad_id = getattr(checkpoint.model_config.get_text_config(), "pad_token_id", None)
        while len(ids) > 1 and ids[-1] == pad_id:
            ids = ids[:-1]
        return replace(item, token_ids=ids)


def _make_prompt(item: PoolingInput) -> Any:
    prompt: dict[str, Any] = {"prompt_token_ids": list(item.token_ids)}
    if item.image:
        prompt["multi_modal_data"] = {"image": [Image.fromarray(item.image.pixels)]}
        prompt["multi_modal_uuids"] = {"image": [item.image.digest]}
    return prompt
