"""First tokens and throughput of this checkout, beside another checkout's.

Run `python -m benchmarks.against CHECKOUT`. Both serve the clock engine from this environment, and
take the loads in turn while the other is paused.
"""

import argparse
import statistics
from functools import partial
from pathlib import Path

from benchmarks import graph, servers, workloads
from benchmarks.load import closed_loop
from benchmarks.results import Row
from tests.servers import ROOT
from tests.support.downloads import SMOLLM, downloaded

SHORT_REPLY = 8


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.against", description=__doc__)
    parser.add_argument("checkout", type=Path)
    parser.add_argument("--repeats", type=int, default=6, help="default: 6")
    flags = parser.parse_args()
    row, models = Row(flags.repeats), [graph.clocked("text", downloaded(SMOLLM))]
    roots = {"theirs": flags.checkout.resolve(), "ours": ROOT}
    starting = {
        n: servers.beamsplit(servers.MAIN, models, servers.SHIPPED, r) for n, r in roots.items()
    }
    with servers.running(**starting) as up:
        for server in up.values():
            graph.warm(server, 256)
        for order in row.turns(list(up)):
            for name in order:
                servers.run_only(name, up)
                _measure(row, name, up[name])
    print(f"\n{'median':50}{'theirs':>10}{'ours':>10}")
    for figure in (key.removeprefix("ours, ") for key in row.samples if key.startswith("ours, ")):
        if f"theirs, {figure}" in row.samples:
            medians = (statistics.median(row.samples[f"{name}, {figure}"]) for name in roots)
            print(f"{figure:50}" + "".join(f"{median:10.1f}" for median in medians))


def _measure(row: Row, name: str, server: servers.Server) -> None:
    alone = closed_loop(server.url, workloads.texts("text", 40, 5), 1)
    row.add(f"{name}, 1 stream: first token", alone.first_token_ms)
    for clients in (64, 256):
        graph.crowd(row, f"{name}, {clients} streams", server, clients, 2)
    load = partial(closed_loop, server.url, workloads.texts("text", 640, SHORT_REPLY), 64)
    short = row.profiled(f"{name}, short replies", server, load)
    row.add(f"{name}, short replies: requests/s", short.tokens_per_s / SHORT_REPLY)


if __name__ == "__main__":
    main()
