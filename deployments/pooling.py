"""The deployment for a model that embeds or reranks."""

from collections.abc import AsyncGenerator

from beamsplit.errors import ApiError
from beamsplit.generation import PoolingInput, Retry, Vectors
from deployments.replica.model import ModelReplica, report_or_exit


class PoolingReplica(ModelReplica):
    # A call is short and keeps no KV cache, and a batch can hold only the calls that were let in.
    capacity = 64

    async def pool(
        self, inputs: list[PoolingInput], request_id: str, retry: Retry | None = None
    ) -> AsyncGenerator[Vectors | ApiError]:
        """Yields the vectors or an error. `TextModel.reply` says why it is a stream."""
        try:
            yield await self._guard.pool(inputs, retry)
        except Exception as error:
            yield report_or_exit(error, request_id)
