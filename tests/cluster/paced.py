"""The real transformers engine, slowed down so that a tiny model's streams last long enough."""

import asyncio
from contextlib import aclosing

from beamsplit.engines.transformers.engine import TransformersEngine

ENGINE = "tests.cluster.paced:PacedEngine"
TOKEN_S = 0.15


class PacedEngine(TransformersEngine):
    async def generate(self, generation):
        async with aclosing(super().generate(generation)) as deltas:
            async for delta in deltas:
                yield delta
                await asyncio.sleep(TOKEN_S)
