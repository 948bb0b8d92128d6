"""Builds the arguments and the requests through which vLLM loads LoRA adapters."""

import asyncio
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, get_args

from vllm.config.lora import MaxLoRARanks
from vllm.lora.request import LoRARequest
from vllm.platforms import current_platform
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.exceptions import EngineDeadError

from beamsplit.engines.adapters import Adapters
from beamsplit.engines.vllm.lora.files import find_folder
from beamsplit.errors import Unavailable

# Each adapter that a batch can hold takes GPU memory, whether or not it is in use.
ADAPTERS_IN_A_BATCH = 8


def build_lora_arguments(adapters: Adapters, stated: dict[str, Any]) -> dict[str, Any]:
    """Defaults, for what the operator's `engine_args` do not say."""
    if not (count := len(adapters.usable)):
        return {}
    rank = max(adapter.rank for adapter in adapters.usable.values())
    # On a CPU, vLLM 0.32 applies its last slot to the base's requests, so that slot stays empty.
    slots = count + 1 if current_platform.is_cpu() else min(count, ADAPTERS_IN_A_BATCH)
    return {
        "enable_lora": True,
        "max_loras": min(slots, stated.get("max_cpu_loras", slots)),
        "max_cpu_loras": max(count, stated.get("max_loras", slots)),
        "max_lora_rank": min(size for size in get_args(MaxLoRARanks) if size >= rank),
    }


class LoraRequests:
    """Loads each adapter before its first use, since vLLM dies if one fails to load in a step."""

    def __init__(self, llm: AsyncLLM, adapters: Adapters) -> None:
        self._llm, self._adapters = llm, adapters
        adapters.log_ignored()
        self._copies = TemporaryDirectory(prefix="beamsplit-adapters-")
        self._requests = {
            name: LoRARequest(
                name, number, str(find_folder(adapter, Path(self._copies.name, name)))
            )
            for number, (name, adapter) in enumerate(adapters.usable.items(), 1)
        }
        self._loads: dict[str, asyncio.Task[bool]] = {}

    async def load(self, name: str) -> LoRARequest:
        self._adapters.require(name)
        if name not in self._loads:
            self._loads[name] = asyncio.create_task(self._llm.add_lora(self._requests[name]))
        try:
            await asyncio.shield(self._loads[name])
        except EngineDeadError:
            raise
        except Exception as error:
            raise Unavailable(self._adapters.fault(name, error), "model", "model_failed") from None
        return self._requests[name]
