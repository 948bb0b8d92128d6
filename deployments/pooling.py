"""The deployment for a model that embeds or reranks."""

from beamsplit.settings import ModelSettings
from deployments.model import ModelReplica


class PoolingReplica(ModelReplica):
    # A call is short and keeps no KV cache, and a batch can hold only the calls that were let in.
    capacity = 64

    @classmethod
    def capacity_for(cls, model: ModelSettings) -> int:
        stated: int | None = model.engine_args.get("max_num_seqs")
        return stated or cls.capacity
