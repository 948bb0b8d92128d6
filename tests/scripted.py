"""An engine that says what the prompt tells it to, through the real detokeniser.

A message holding `SAY(text)END` makes it write that text. Any other reply counts upwards for as
long as it is allowed. `engine_args.delay_s` slows it, and `engine_args.running` names a folder
that holds one file for each reply in progress. `engine_args.load_s` slows its start.
"""

import asyncio
import itertools
import os
import re
import time
import uuid
from pathlib import Path

from beamsplit.engines.text import Detokenizer
from beamsplit.errors import ReplicaLost
from tests.support.downloads import SMOLLM

ENGINE = "tests.scripted:ScriptedEngine"


def scripted_model(name="scripted", **settings):
    return {"name": name, "source": SMOLLM, "engine": ENGINE, "resources": {"cpus": 0}, **settings}


def say(text):
    return [{"role": "user", "content": f"SAY({text})END"}]


class ScriptedEngine:
    def __init__(self, checkpoint):
        self.tokenizer = checkpoint.tokenizer
        self.detokenizer = Detokenizer(self.tokenizer)
        self.args = checkpoint.settings.engine_args
        time.sleep(self.args.get("load_s", 0))

    async def generate(self, generation):
        prompt = self.tokenizer.decode(list(generation.token_ids))
        if "POISON" in prompt:
            raise ReplicaLost("The engine was poisoned.")
        if "CRASH" in prompt:
            raise RuntimeError("a detail that only the log may hold")
        text = self.detokenizer.start(generation)
        marker = None
        if folder := self.args.get("running"):
            marker = Path(folder) / f"{os.getpid()}-{uuid.uuid4().hex}"
            marker.touch()
        try:
            done = len(generation.progress.token_ids)
            for token_id in itertools.islice(self.script(prompt), done, None):
                await asyncio.sleep(self.args.get("delay_s", 0))
                yield (delta := text.feed([token_id]))
                if delta.finish_reason:
                    return
        finally:
            if marker:
                marker.unlink()

    def script(self, prompt):
        if said := re.findall(r"SAY\((.*?)\)END", prompt, re.DOTALL):
            yield from self.tokenizer.encode(said[-1], add_special_tokens=False)
            yield self.tokenizer.eos_token_id
        for number in itertools.count():
            yield from self.tokenizer.encode(f" {number}", add_special_tokens=False)

    async def check_health(self):
        pass
