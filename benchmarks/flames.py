"""py-spy's flame graphs of Beamsplit's replicas, for `--profile`."""

import re
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.servers import Server
from tests.servers import BIN

NOT_REPLICAS = ("other", "proxy", "haproxy", "engine", "vllm server")


@contextmanager
def recorded(name: str, server: Server, folder: Path | None) -> Iterator[None]:
    """Samples whichever thread holds the GIL, without pausing it. The last repeat's graph stays."""
    with ExitStack() as spies:
        for role, process in server.processes() if folder else ():
            if role not in NOT_REPLICAS:
                folder.mkdir(parents=True, exist_ok=True)
                path = folder / (re.sub(r"\W+", "-", f"{name} {role}") + ".svg")
                flags = ["--gil", "--nonblocking", "--pid", str(process.pid), "--output", path]
                command = [BIN / "py-spy", "record", *flags]
                spy = spies.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
                spies.callback(spy.send_signal, signal.SIGINT)
        yield
