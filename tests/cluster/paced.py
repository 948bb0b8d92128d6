"""The real transformers engine, slowed down so that a tiny model's streams last long enough.

It also fails to order. A prompt that holds POISON ends its process with no last words. In the
folder that CHAOS_FOLDER names, a file `hang-PID` blocks that process's model thread for ever, and
there is a file `trial-PID-…` for each probe, and for each suspect that may still be on trial.
"""

import asyncio
import os
import threading
import uuid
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
        on_trial = retry.trial_tokens if retry else int(generation.request_id == "probe")
        marker = folder / f"trial-{os.getpid()}-{uuid.uuid4().hex}"
        if on_trial:
            marker.touch()
        try:
            async with aclosing(super().generate(generation)) as deltas:
                async for delta in deltas:
                    yield delta
                    if (on_trial := on_trial - 1) == 0:
                        marker.unlink()
                    await asyncio.sleep(TOKEN_S)
        finally:
            marker.unlink(missing_ok=True)
