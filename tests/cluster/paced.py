"""The real transformers engine, slowed down so that a tiny model's streams last long enough.

It also fails to order. A prompt that holds POISON ends its process with no last words. In the
folder that CHAOS_FOLDER names, a file `hang-PID` blocks that process's model thread for ever, and
the file `trial` is touched whenever a suspect that may be on trial writes a token.
"""

import asyncio
import os
import threading
from contextlib import aclosing
from pathlib import Path

from beamsplit.engines.transformers.engine import TransformersEngine

ENGINE = "tests.cluster.paced:PacedEngine"
TOKEN_S = 0.15


class PacedEngine(TransformersEngine):
    async def generate(self, generation):
        folder, retry = Path(os.environ["CHAOS_FOLDER"]), generation.retry
        if "POISON" in self._checkpoint.tokenizer.decode(list(generation.token_ids)):
            os._exit(1)
        if (folder / f"hang-{os.getpid()}").exists():
            self._scheduler._thread.submit(threading.Event().wait)
        on_trial = retry.trial_tokens if retry else 0
        async with aclosing(super().generate(generation)) as deltas:
            async for delta in deltas:
                if (on_trial := on_trial - 1) >= 0:
                    (folder / "trial").touch()
                yield delta
                await asyncio.sleep(TOKEN_S)
