"""The console and the metrics of a running graph, with teams, two ingress replicas and a prefix."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

from beamsplit.hub import fetch_small_files
from tests.scripted import say as saying
from tests.scripted import scripted_model
from tests.servers import KEY, Endpoint, beamsplit_serve, eventually, write_config
from tests.support.batches import make_sayings, run_batch
from tests.support.browser import HTML, card, expect, replies, say, sign_in, visiting
from tests.support.downloads import SMOLLM
from tests.support.monitoring import alert_rules, panel_queries, series_in

CHAT = "/v1/chat/completions"
TEAMS = """
teams:
  - {name: red, keys: [red-key], models: [front], max_concurrent: 4}
  - {name: blue, keys: [blue-key]}
"""
NO_CPU = {"resources": {"cpus": 0}}


def scaled(name, least, most):
    scaling = {"min_replicas": least, "max_replicas": most, "target_ongoing_requests": 64}
    return {"name": name, "autoscaling_config": scaling}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("graph")
    (teams := folder / "teams.yaml").write_text(TEAMS)
    # A model's name cannot hold markup, but its aliases and its source can.
    (source := folder / "<img src=x onerror=alert(2)>").symlink_to(fetch_small_files(SMOLLM))
    slow = {"delay_s": 0.05, "max_num_seqs": 2}
    args = {
        "models": [
            scripted_model("chat", source=str(source), aliases=[HTML], engine_args=slow),
            scripted_model("hush"),
        ],
        "routes": [{"name": "front", "targets": [{"model": "chat"}]}],
        "ingress": {**NO_CPU, "teams_file": str(teams)},
        "media": NO_CPU,
    }
    deployments = [scaled("ingress", 2, 2), scaled("hush", 0, 1), scaled("media", 0, 1)]
    config = write_config(folder, args, route_prefix="/llm", deployments=deployments)
    variables = {"BEAMSPLIT_API_KEYS": KEY, "RAY_AUTH_SKIP_METRICS": "1"}
    with beamsplit_serve("--config", config, **variables) as served:
        endpoint = Endpoint(served.url + "/llm")
        endpoint.teams_file = teams
        endpoint.logs = Path(re.search(r"Logs are in (\S+)", served.process.output)[1])
        yield endpoint


@pytest.fixture
def console(browser, server):
    with visiting(browser, server.url, "/console") as page:
        yield page


def as_team(server, team):
    return Endpoint(server.url, f"{team}-key")


def usage_of(console, team):
    """The team's requests, tokens in, tokens out, refusals and other errors."""
    row = console.locator("#usage tr").filter(has_text=re.compile(f"^{team}"))
    return row.locator("td:nth-child(n+3):nth-child(-n+7)")


def test_usage_through_both_ingress_replicas_adds_up(console, server):
    def ask(_):
        return as_team(server, "blue").chat(model="chat", messages=saying("Hi.")).json["usage"]

    def ingresses_that_served():
        logs = server.logs.glob("replica_beamsplit_ingress_*")
        return sum("blue" in log.read_text() for log in logs)

    sign_in(console, KEY)
    with ThreadPoolExecutor(4) as pool:
        usages = list(pool.map(ask, range(20)))
    read, written = (sum(u[f"{kind}_tokens"] for u in usages) for kind in ("prompt", "completion"))
    expect(usage_of(console, "blue")).to_have_text(["20", f"{read:,}", f"{written:,}", "0", "0"])
    eventually(lambda: ingresses_that_served() == 2, 10)
    expect(console.locator(".state")).to_have_text(["ready", "asleep"])


def test_the_charts_follow_live_streams_and_their_queue(console, server):
    sign_in(console, KEY)
    charts, red = card(console, "chat").get_by_role("slider"), as_team(server, "red")
    body = {"model": "chat", "messages": [{"role": "user", "content": "Count."}], "stream": True}
    with ExitStack() as streams, ThreadPoolExecutor(2) as pool:
        for _ in range(2):
            streams.enter_context(red.open(CHAT, body | {"max_tokens": 7000}))
        waiting = [pool.submit(red.send, CHAT, body | {"max_tokens": 2}) for _ in range(2)]
        try:
            live = r"Replicas 1, Queue 2, First token [\d.]+ m?s, Tokens/s [1-9]"
            expect(charts).to_have_attribute("aria-valuetext", re.compile(live))
            expect(charts).to_contain_text("2 running")
            assert red.send(CHAT, body).status == 429
        finally:
            streams.close()
        assert [answer.result().status for answer in waiting] == [200, 200]
    expect(charts).to_contain_text("0 running")
    expect(usage_of(console, "red").nth(3)).to_have_text("1")
    assert charts.locator(".line").last.evaluate("line => line.getBBox().height") > 50


def test_markup_in_names_ids_and_errors_stays_text(console, server):
    body = {"model": f"no {HTML}", "messages": saying("Hi.")}
    assert server.send(CHAT, body, {"x-request-id": HTML}).status == 404
    sign_in(console, KEY)
    expect(card(console, "chat")).to_contain_text(f"Also {HTML}")
    expect(card(console, "chat")).to_contain_text("<img src=x onerror=alert(2)>")
    console.get_by_label("Find an error").fill(HTML)
    expect(console.locator(".request code")).to_have_text(HTML)
    expect(console.locator(".message")).to_contain_text(f"'no {HTML}' does not exist")
    assert console.locator("img, li b, .identity b").count() == 0


def test_a_team_sees_only_its_own_and_takes_its_key_to_the_playground(console, server):
    assert as_team(server, "blue").chat(model="hush", messages=[]).status == 400
    sign_in(console, "red-key")
    expect(console.get_by_role("heading", name="Team red")).to_be_visible()
    console.get_by_role("link", name="Playground").press("Enter")
    expect(console.get_by_label("Model", exact=True).locator("option")).to_have_text(
        ["auto", "chat", "front"]
    )
    console.get_by_label("Model", exact=True).select_option("front")
    say(console, f"SAY(*{HTML}*)END")
    expect(replies(console).locator("em")).to_have_text(HTML)
    expect(console.locator(".assistant h2")).to_have_text("chat")
    console.get_by_role("link", name="Console").press("Enter")
    expect(usage_of(console, "red").first).to_be_visible()
    assert not re.search("blue|hush|Operators", console.locator("main").text_content())


def test_ray_exports_what_the_alerts_and_the_team_panels_query(server):
    """Ray exports a metric once it has a value, so this follows the tests that give them one."""
    run_batch(Endpoint(server.url, "blue-key").client, make_sayings(1, model="chat"))
    # The engine's death makes a failover. The reply does not matter, so nothing waits for it.
    (pool := ThreadPoolExecutor()).submit(server.chat, model="chat", messages=saying("POISON"))
    pool.shutdown(wait=False)
    (port,) = server.logs.parents[1].glob("metrics_export_port_*")
    node = Endpoint(f"http://127.0.0.1:{port.read_text().strip()}")
    queries = [*(rule["expr"] for rule in alert_rules()), *panel_queries("teams")]
    missing = {pair for pair in series_in(queries) if "vllm" not in pair[0]}
    assert ("ray_beamsplit_team_refusals_total", "limit") in missing

    def is_exported():
        for family in text_string_to_metric_families(node.send("/metrics").text):
            for sample in family.samples:
                missing.difference_update((sample.name, key) for key in ("", *sample.labels))
        return not missing

    # One counter exists only once an edit has been refused.
    server.teams_file.write_text(f"{TEAMS}misspelt: 1\n")
    eventually(is_exported, 90, missing, pause_s=2)
