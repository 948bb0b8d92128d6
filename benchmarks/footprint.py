"""How long the embedded default takes to start, and the memory that each deployment holds."""

import time
from collections import Counter

from beamsplit.settings import MIB
from benchmarks import workloads
from benchmarks.load import closed_loop
from benchmarks.results import Row
from benchmarks.servers import Server
from tests.servers import beamsplit_serve
from tests.support.downloads import SMOLVLM, downloaded


def footprint(row: Row) -> None:
    """`beamsplit serve` with no flags: time to ready, and memory once both models have answered."""
    for source in ("HuggingFaceTB/SmolLM2-360M-Instruct", SMOLVLM):
        downloaded(source)
    for _ in range(row.repeats):
        start = time.monotonic()
        with beamsplit_serve() as endpoint:
            row.add("time to ready", time.monotonic() - start)
            bodies = workloads.texts("text", 1, 4) + workloads.photos("vision", 1, 4)
            closed_loop(endpoint.url, bodies, 1)
            record(row, Server(endpoint.url, endpoint.process), "default")
    total = [mib * MIB / 1e9 for mib in row.samples["default: MiB in all"]]
    row.check("Embedded default: memory", total, " GB", "≤ 8")
    row.check("Embedded default: time to ready", row.samples["time to ready"], " s")


def record(row: Row, server: Server, name: str) -> None:
    """Each role's resident memory, and their total with shared pages counted once."""
    resident, total = Counter[str](), 0
    for role, process in server.processes():
        memory = process.memory_full_info()
        resident[role] += memory.rss
        total += memory.pss
        heavy = [m.path for m in process.memory_maps() if _is_engine_or_weights(m.path)]
        if heavy and role in ("ingress", "media"):
            raise RuntimeError(f"the {role} replica has loaded {heavy[0]}")
    for role, size in resident.items():
        row.add(f"{name}: resident MiB, {role}", size / MIB)
    row.add(f"{name}: MiB in all", total / MIB)


def _is_engine_or_weights(path: str) -> bool:
    return "/site-packages/vllm/" in path or "/blobs/" in path or path.endswith(".safetensors")
