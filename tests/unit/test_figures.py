"""The published figures are the measured ones."""

import json

from benchmarks.gpu.publish import DOCS, fill_tables

PAGE = (DOCS / "performance.md").read_text()


def test_the_docs_tables_are_the_results_file():
    samples = json.loads((DOCS / "performance.json").read_text())["gpu"]["samples"]
    assert fill_tables(PAGE, samples) == PAGE


def test_a_miss_is_never_rounded_onto_its_target():
    samples = {"short": {"requests/s": {"beamsplit": [849.9], "vllm-rust": [1000]}}}
    assert "| 850 | 1,000 | 0.8499 | ≥ 0.85, **missed** |" in fill_tables(PAGE, samples)


def test_a_ratio_is_taken_within_each_repeat():
    samples = {"short": {"requests/s": {"beamsplit": [90, 100, 400], "vllm-rust": [100, 50, 200]}}}
    assert "| 2 (0.9 to 2) | ≥ 0.85 |" in fill_tables(PAGE, samples)
