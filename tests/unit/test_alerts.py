"""The alert rules and the dashboards, as Prometheus reads them."""

import re

import pytest
import yaml

from beamsplit.metrics import Metrics
from tests.servers import ROOT
from tests.support.monitoring import ALERTS, alert_rules, panel_queries, promtool, series_in

CASES = ALERTS.with_name("alerts_test.yml")
NAMES = {rule["alert"] for rule in alert_rules()}


def test_the_rules_pass_their_cases():
    promtool("check", "rules", "--lint-fatal", ALERTS)
    promtool("test", "rules", CASES)


def test_every_alert_fires_in_a_case_and_is_in_the_manual():
    cases = yaml.safe_load(CASES.read_text())["tests"]
    checks = [check for case in cases for check in case["alert_rule_test"]]
    assert {check["alertname"] for check in checks if check.get("exp_alerts")} == NAMES
    assert set(re.findall(r"`(Beamsplit\w+)`", (ROOT / "docs" / "console.md").read_text())) == NAMES


def test_the_rules_use_only_the_vllm_series_that_are_checked_on_real_vllm():
    used = series_in(rule["expr"] for rule in alert_rules())
    of_vllm = {(name, label) for name, label in used if "vllm" in name}
    assert ("ray_vllm_kv_cache_usage_perc", "model_name") in of_vllm
    assert of_vllm <= series_in(panel_queries("beamsplit"))


def test_the_dashboards_show_every_metric_that_the_ingress_keeps():
    names = set()

    def declare(name, *_, **__):
        names.add(f"ray_{name}")

    Metrics(declare, declare)
    series = series_in([*panel_queries("beamsplit"), *panel_queries("teams")])
    assert {name.rpartition("_")[0] for name, _ in series if "beamsplit" in name} == names


@pytest.mark.parametrize("dashboard", ["beamsplit", "teams"])
def test_every_panels_query_is_valid(dashboard, tmp_path):
    queries = [re.sub(r"\$__\w+", "5m", query) for query in panel_queries(dashboard)]
    rules = [{"record": f"panel_{number}", "expr": query} for number, query in enumerate(queries)]
    (file := tmp_path / "rules.yml").write_text(
        yaml.safe_dump({"groups": [{"name": dashboard, "rules": rules}]})
    )
    promtool("check", "rules", file)
