"""py-spy's samples of Beamsplit's replicas, for `--profile`."""

import re
import signal
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from benchmarks.gpu.contenders import Contender
from tests.servers import BIN

NOT_REPLICAS = ("other", "proxy", "haproxy", "engine", "vllm server")


@contextmanager
def sampled(name: str, contender: Contender, folder: Path | None) -> Iterator[None]:
    """Samples whichever thread holds the GIL, without pausing it, into folded stacks.

    speedscope and flamegraph.pl read those. The last repeat's file stays."""
    with ExitStack() as spies:
        for role, process in contender.processes() if folder else ():
            if role not in NOT_REPLICAS:
                folder.mkdir(parents=True, exist_ok=True)
                path = folder / (re.sub(r"\W+", "-", f"{name} {contender.name} {role}") + ".txt")
                flags = ["--gil", "--nonblocking", "--format", "raw", "--pid", str(process.pid)]
                command = [BIN / "py-spy", "record", *flags, "--output", path]
                spy = spies.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
                spies.callback(spy.send_signal, signal.SIGINT)
        yield
