"""Measures Beamsplit beside its peers, and merges each row into performance.json as it ends."""

import argparse
import sys
import traceback
from functools import partial
from pathlib import Path

from benchmarks import (
    chart,
    embeddings,
    engines,
    fast,
    footprint,
    graph,
    routing,
    scaling,
    transformers_engine,
)
from benchmarks.results import Row, merged_into, table, with_table
from benchmarks.servers import Server
from tests.servers import ROOT

ROWS = {
    row.__name__: row
    for row in (
        fast.fast,
        graph.streams,
        graph.relay,
        graph.modes,
        engines.text,
        engines.direct,
        engines.photos,
        transformers_engine.transformers,
        embeddings.embeddings,
        routing.routing,
        scaling.scaling,
        footprint.footprint,
    )
}
# What can be measured from outside, and the figures that each yields.
BY_URL = {
    "text": (engines.compare_text, [f"{load}: tokens/s" for load in engines.CLIENTS]),
    "photos": (engines.compare_photos, ["{model}: requests/s"]),
}


def main() -> None:
    flags = _flags()
    path = flags.out / "performance.json"
    failed = []
    for name in flags.rows:
        print(f"\n{name}", flush=True)
        row = Row(flags.repeats, flags.smoke, profiles=flags.out / name if flags.profile else None)
        try:
            (partial(_by_url, flags, name) if flags.url else ROWS[name])(row)
        except Exception:
            traceback.print_exc()
            failed.append(name)
            continue
        results = merged_into(path, name, row.result())
        print(table(row.checks), flush=True)
        if not flags.url:
            checks = [c for key in ROWS if key in results for c in results[key]["checks"]]
            chart.draw(checks, path.with_suffix(".png"))
            if (page := path.with_suffix(".md")).exists():
                page.write_text(with_table(page.read_text(), checks))
    if failed:
        sys.exit(f"These rows did not finish: {', '.join(failed)}")
    print(f"\nThe results are in {path}")


def _by_url(flags: argparse.Namespace, name: str, row: Row) -> None:
    urls = {"beamsplit": flags.url, "peer": flags.peer_url}
    up = {key: Server(url.rstrip("/").removesuffix("/v1")) for key, url in urls.items() if url}
    compare, figures = BY_URL[name]
    compare(row, up, flags.model)
    for figure in (figure.format(model=flags.model) for figure in figures):
        row.check(figure, row.samples[f"beamsplit, {figure}"], "")
        if flags.peer_url:
            ratio = row.ratio(f"beamsplit, {figure}", f"peer, {figure}")
            row.check(f"{figure} over the peer's", ratio, "x")


def _flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="rows:\n" + "\n".join(f"  {name:14}{row.__doc__}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("rows", nargs="*", metavar="ROW", help="default: all, or text with --url")
    parser.add_argument("--repeats", type=int, default=3, help="default: 3")
    parser.add_argument("--out", type=Path, help="default: docs; build with the next three flags")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to see that it all runs")
    parser.add_argument("--profile", action="store_true", help="flame graphs of the replicas")
    parser.add_argument("--url", help="your own deployment; its key goes in BEAMSPLIT_BENCH_KEY")
    parser.add_argument("--peer-url", help="another server of the same model, to alternate with")
    parser.add_argument("--model", default="text", help="the model's name there; default: text")
    flags = parser.parse_args()
    known = BY_URL if flags.url else ROWS
    if unknown := [name for name in flags.rows if name not in known]:
        parser.error(f"there is no row {unknown[0]!r}; use any of: {', '.join(known)}")
    if flags.repeats < 1:
        parser.error(f"--repeats must be 1 or more; got {flags.repeats}")
    if flags.peer_url and not flags.url:
        parser.error("--peer-url needs --url")
    flags.rows = flags.rows or (["text"] if flags.url else list(ROWS))
    flags.out = flags.out or ROOT / (
        "build" if flags.smoke or flags.profile or flags.url else "docs"
    )
    return flags


if __name__ == "__main__":
    main()
