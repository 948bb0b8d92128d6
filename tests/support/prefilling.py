"""An engine that takes a second to prefill, shows that in its `load`, and replies with its pid."""

import asyncio
import os

from beamsplit.engines.protocol import EngineLoad
from tests.scripted import ScriptedEngine


class Prefilling(ScriptedEngine):
    queued_tokens = 0

    @property
    def load(self):
        return EngineLoad(self.queued_tokens)

    async def generate(self, generation):
        self.queued_tokens += len(generation.token_ids)
        try:
            await asyncio.sleep(1)
        finally:
            self.queued_tokens -= len(generation.token_ids)
        async for delta in super().generate(generation):
            yield delta

    def script(self, prompt):
        return super().script(f"SAY({os.getpid()})END")
