"""The published figures are the measured ones."""

import json

from benchmarks.results import Row, median, table, with_table
from tests.servers import ROOT


def test_the_docs_table_is_the_results_file():
    results = json.loads((ROOT / "docs/performance.json").read_text())
    checks = [check for name, row in results.items() if name != "bfcl" for check in row["checks"]]
    page = (ROOT / "docs/performance.md").read_text()
    assert table(checks) in with_table(page, checks)
    assert sorted(with_table(page, checks).splitlines()) == sorted(page.splitlines())


def test_a_miss_is_never_rounded_onto_its_target():
    row = Row(3)
    row.check("close", [2.5, 2.999, 3.5], "x", "≥ 3")
    assert median(row.checks[0]) == "2.999x"
    assert "**no**" in table(row.checks)
