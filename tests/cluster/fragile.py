"""A scripted engine whose starts can be made to fail, and which notes its starts and its shutdown.

While the file `NAME.fault` is in `engine_args.folder`, model NAME fails as the file says.
"""

import os
import signal
import time
from pathlib import Path

from tests.cluster.clients import scripted
from tests.scripted import ScriptedEngine

OUT_OF_MEMORY = "CUDA out of memory"


def fragile(name, folder, fault=None, **engine_args):
    if fault:
        (folder / f"{name}.fault").write_text(fault)
    model = scripted(name, folder=str(folder), **engine_args)
    return model | {"engine": f"{__name__}:FragileEngine"}


def read_starts(folder, name):
    """The time of each start."""
    path = folder / f"{name}.starts"
    return [float(line) for line in path.read_text().split()] if path.exists() else []


class FragileEngine(ScriptedEngine):
    def __init__(self, checkpoint):
        settings = checkpoint.settings
        self._file = Path(settings.engine_args["folder"], settings.name).with_suffix
        with self._file(".starts").open("a") as starts:
            print(time.time(), file=starts)
        if self._file(".fault").exists():
            if (fault := self._file(".fault").read_text()) == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError(fault)
        super().__init__(checkpoint)

    def shutdown(self):
        self._file(".shutdown").touch()
