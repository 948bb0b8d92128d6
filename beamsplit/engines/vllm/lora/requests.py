"""Builds the arguments and the requests through which vLLM loads LoRA adapters."""

import asyncio
import itertools
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

from vllm.config.lora import MaxLoRARanks
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from beamsplit.engines.adapters import Adapter, Adapters
from beamsplit.engines.vllm.lora.files import find_folder
from beamsplit.errors import ConfigError, ReplicaLost
from beamsplit.settings import ModelSettings

# Each adapter that a batch can hold takes GPU memory, whether or not it is in use.
ADAPTERS_IN_A_BATCH = 8
# vLLM fixes the highest rank as it starts. This leaves room for most adapters that come later.
LEAST_RANK = 64


def build_lora_arguments(adapters: Adapters, model: ModelSettings) -> dict[str, Any]:
    """Defaults, for what the operator's `engine_args` do not say."""
    if not model.starts_with_lora:
        return {}
    count, stated = len(adapters.usable), model.engine_args
    rank = max([LEAST_RANK, *(adapter.rank for adapter in adapters.usable.values())])
    slots = min(count + 1, ADAPTERS_IN_A_BATCH)
    if current_platform.is_cpu():
        slots = count + ADAPTERS_IN_A_BATCH
    return {
        "enable_lora": True,
        "max_loras": min(slots, stated.get("max_cpu_loras", slots)),
        "max_cpu_loras": max(count + ADAPTERS_IN_A_BATCH, stated.get("max_loras", slots)),
        "max_lora_rank": min(size for size in get_args(MaxLoRARanks) if size >= rank),
    }


class LoraLoader:
    """Loads an adapter before its first use, since vLLM dies if one fails to load in a step."""

    def __init__(self, llm: AsyncLLM) -> None:
        self._llm, self._numbers = llm, itertools.count(1)
        self._copies = TemporaryDirectory(prefix="beamsplit-adapters-")

    async def load(self, adapter: Adapter) -> LoRARequest:
        config: Any = self._llm.vllm_config.lora_config
        if adapter.rank > config.max_lora_rank:
            raise ConfigError(
                f"its rank is {adapter.rank}, and the model started with room for "
                f"{config.max_lora_rank}; raise engine_args.max_lora_rank, which restarts it"
            )
        number = next(self._numbers)
        # On a CPU, vLLM 0.32 applies its last slot to the base's requests, so that stays empty.
        if current_platform.is_cpu() and number >= config.max_loras:
            raise ConfigError("on a CPU, no more adapters fit; raise engine_args.max_loras")
        folder = await asyncio.to_thread(find_folder, adapter, Path(self._copies.name, str(number)))
        # The prefix cache keeps adapters apart by this name, so it must change with the files.
        request = LoRARequest(f"adapter-{number}", number, str(folder))
        try:
            await self._llm.add_lora(request)
        except EngineDeadError:
            raise ReplicaLost("vLLM's engine process died.") from None
        return request
