"""The pages while a real cluster is in trouble: models that fail, are overloaded or hold work."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import psutil
import pytest

from tests.cluster.clients import held_open, request, scripted
from tests.cluster.fragile import OUT_OF_MEMORY, fragile
from tests.cluster.nodes import local_cluster
from tests.servers import KEY, Endpoint, eventually
from tests.support import small_cache
from tests.support.batches import make_line, start_batch
from tests.support.browser import card, expect, replies, say, sign_in, visiting

TEAMS = "teams: [{name: few, keys: [few-key]}, {name: many, keys: [many-key]}]"
NO_GPU = {"resources": {"gpus": 0, "cpus": 0}}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    (teams := tmp_path_factory.mktemp("troubles") / "teams.yaml").write_text(TEAMS)
    with local_cluster(gpus=[2], BEAMSPLIT_API_KEYS=KEY) as cluster:
        cached = scripted("cached", delay_s=0.04) | {"engine": small_cache.REMEMBERING_ENGINE}
        cluster.add_model(cached | {"max_hold_s": 600}, 1)
        cluster.add_model(scripted("narrow", delay_s=0.04, max_num_seqs=1), 1)
        cluster.application["deployments"][-1]["max_queued_requests"] = 1
        cluster.add_model(fragile("broken", cluster.folder, OUT_OF_MEMORY) | NO_GPU, 1)
        cluster.add_model(scripted("unplaced") | {"resources": {"gpus": 4}}, 1)
        cluster.set_scaling("media", 0)
        cluster.application["args"]["ingress"] = {"teams_file": str(teams)}
        cluster.endpoint = Endpoint(cluster.endpoint.url, KEY)
        cluster.wait_until_serving()
        for name in ("cached", "narrow"):
            cluster.wait_for(name, 1)
        yield cluster


@pytest.fixture
def console(browser, cluster):
    with visiting(browser, cluster.endpoint.url, "/console") as page:
        sign_in(page, KEY)
        yield page


@pytest.fixture
def playground(console):
    console.get_by_role("link", name="Playground").click()
    return console


def as_team(cluster, team):
    return Endpoint(cluster.endpoint.url, f"{team}-key")


def choose(playground, model):
    playground.get_by_label("Model", exact=True).select_option(model)


def test_the_console_says_why_a_model_cannot_start(console):
    expect(console.locator("#health")).to_contain_text(
        re.compile(rf"broken cannot start\..*{OUT_OF_MEMORY}")
    )
    expect(card(console, "broken").locator(".state")).to_have_text("failed")


def test_the_playground_says_that_a_model_has_failed_or_is_starting(playground, cluster):
    eventually(lambda: cluster.endpoint.states()["broken"]["state"] == "failed", pause_s=0.5)
    choose(playground, "broken")
    expect(playground.get_by_role("status")).to_contain_text(
        re.compile(rf"broken has failed\..*{OUT_OF_MEMORY}")
    )
    choose(playground, "unplaced")
    expect(playground.get_by_role("status")).to_contain_text(
        "unplaced is starting. A replica is waiting for resources"
    )


def test_a_model_that_refuses_for_overload_is_not_shown_as_ready(console, cluster):
    def ask(_):
        return as_team(cluster, "few").chat(**request("narrow", max_tokens=40)).status

    expect(card(console, "narrow").locator(".state")).to_have_text("ready")
    with ThreadPoolExecutor(12) as pool:
        refused = list(pool.map(ask, range(12))).count(429)
    expect(console.locator("#health")).to_contain_text(
        f"narrow refused {refused} of 12 requests. Its queue was full."
    )
    expect(card(console, "narrow").locator(".state")).to_have_text("overloaded")


def test_the_console_shows_held_turns_and_cache_hits(console, cluster):
    many, model = as_team(cluster, "many"), card(console, "cached")
    # Two such turns do not fit in the cache.
    first, second = (f" {word}" * 5000 for word in ("the", "one"))
    for _ in range(2):
        assert many.chat(**request("cached", first)).status == 200
    expect(model).to_contain_text(re.compile(r"(4\d|50)% of prompt tokens were cached"))
    with ExitStack() as stack:
        stack.enter_context(held_open(many, request("cached", first, 3100)))
        expect(model).to_contain_text("1 running")
        stack.enter_context(held_open(many, request("cached", second, 20)))
        expect(model).to_contain_text("1 request held for the cache")
    expect(model).not_to_contain_text("held for the cache")


def test_the_console_follows_a_batch(console, cluster):
    client = as_team(cluster, "many").client
    lines = [make_line(f"n{i}", request("narrow", max_tokens=10)) for i in range(500)]
    batch = start_batch(client, lines)
    cells = console.get_by_role("row").filter(has_text=batch.id).get_by_role("cell")
    expect(cells).to_have_text(["", "in progress", "500", re.compile(r"^[1-9]\d?$"), "0"])
    client.batches.cancel(batch.id)
    expect(cells.nth(1)).to_have_text("cancelled")


def test_a_months_teams_are_sorted_by_size(console, cluster):
    for team, words in (("few", 1), ("many", 2000)):
        assert as_team(cluster, team).chat(**request("cached", " six" * words)).status == 200
    teams = console.locator("#bill tbody tr:first-child th")
    expect(teams.filter(has_text=re.compile("few|many"))).to_have_text(["many", "few"])
    console.get_by_label("Month", exact=True).select_option(index=2)
    expect(console.locator("#bill")).to_have_text("Nothing was used in this month.")


def test_the_reference_groups_its_routes_describes_their_fields_and_links_back(browser, cluster):
    with visiting(browser, cluster.endpoint.url, "/docs") as page:
        groups = page.locator(".opblock-tag")
        expect(groups.first).to_be_visible()
        assert groups.count() > 3
        expect(groups.filter(has_text="default")).to_have_count(0)
        page.locator("[data-path='/v1/chat/completions']").click()
        page.get_by_role("tab", name="Schema").first.click()
        body = page.locator(".opblock-section-request-body")
        body.get_by_role("button", name="seed", exact=True).click()
        expect(body).to_contain_text("Makes sampling repeatable.")
        with page.expect_popup() as opened:
            page.get_by_role("link", name="playground").first.click()
        expect(opened.value.get_by_label("Message")).to_be_attached()


def test_a_stream_whose_ingress_dies_is_not_called_stopped(playground, cluster):
    choose(playground, "cached")
    playground.get_by_label("Max tokens").fill("3000")
    say(playground, "Count.")
    expect(replies(playground)).to_contain_text("1 2 3")
    (ingress,) = cluster.replicas("ingress")
    psutil.Process(ingress).kill()
    expect(playground.locator(".stats")).to_contain_text("broken off")
    expect(playground.get_by_role("alert")).to_contain_text("closed before the reply ended")
    expect(replies(playground)).to_contain_text("1 2 3")
