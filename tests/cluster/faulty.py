"""The scripted engine, with the faults of a real one. `engine_args.folder` holds its orders."""

import asyncio
import os
from pathlib import Path

from tests.scripted import ScriptedEngine

ENGINE = "tests.cluster.faulty:FaultyEngine"


class FaultyEngine(ScriptedEngine):
    """POISON makes it raise as vLLM's engine does when its process dies, and SEGFAULT ends the
    process outright. Each leaves a file `crash-PID`. It hangs while there is a file `hang-PID`."""

    async def generate(self, generation):
        folder, prompt = Path(self.args["folder"]), self.tokenizer.decode(generation.context_ids)
        if "POISON" in prompt or "SEGFAULT" in prompt:
            (folder / f"crash-{os.getpid()}").touch()
        if "SEGFAULT" in prompt:
            os._exit(1)
        async for delta in super().generate(generation):
            if (folder / f"hang-{os.getpid()}").exists():
                await asyncio.Event().wait()
            yield delta
