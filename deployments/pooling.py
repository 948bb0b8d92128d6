"""The deployment for a model that embeds or reranks."""

from collections.abc import AsyncGenerator
from typing import cast

from beamsplit.engines.protocol import PoolingEngine
from beamsplit.errors import ApiError
from beamsplit.generation import PoolingInput, Vectors
from deployments.replica.model import ModelReplica, report_or_exit


class PoolingReplica(ModelReplica):
    # A call is short and keeps no KV cache, and a batch can hold only the calls that were let in.
    capacity = 64

    async def pool(
        self, inputs: list[PoolingInput], request_id: str
    ) -> AsyncGenerator[Vectors | ApiError]:
        """Yields the vectors or an error. `TextModel.reply` says why it is a stream."""
        try:
            yield await cast(PoolingEngine, self._engine).pool(inputs)
        except Exception as error:
            yield report_or_exit(error, request_id)
