"""The benchmarks that need no simulated GPU: `python -m benchmarks.rows ROW`."""

import argparse

from benchmarks import footprint, routing, scaling, transformers_engine
from benchmarks.results import Row, table

ROWS = {
    row.__name__: row
    for row in (
        routing.routing,
        scaling.scaling,
        transformers_engine.transformers,
        footprint.footprint,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(
        "python -m benchmarks.rows",
        epilog="rows:\n" + "\n".join(f"  {name:14}{row.__doc__}" for name, row in ROWS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("row", choices=ROWS)
    parser.add_argument("--repeats", type=int, default=3, help="default: 3")
    parser.add_argument("--smoke", action="store_true", help="tiny sizes, to see that it all runs")
    flags = parser.parse_args()
    if flags.repeats < 1:
        parser.error(f"--repeats must be 1 or more; got {flags.repeats}")
    row = Row(flags.repeats, flags.smoke)
    ROWS[flags.row](row)
    print(table(row.checks))


if __name__ == "__main__":
    main()
