"""The console when models fail, the store is down or the server goes away."""

import re

import pytest

from beamsplit.admission.states import ModelState
from tests.inprocess import LocalBackend, serving
from tests.scripted import say
from tests.servers import KEY
from tests.support.browser import HTML, card, clipboard, expect, fits, sign_in, visiting
from tests.support.responses import byte_model

STATES = {
    "ready": ModelState("ready", 2),
    "asleep": ModelState("asleep"),
    "stuck": ModelState("starting", 0, "No GPU.", "waiting_for_resources", last_failure="Killed."),
    "broken": ModelState("failed", 0, HTML + "x" * 200),
}


class Troubled(LocalBackend):
    async def states(self):
        return STATES


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    (keys := tmp_path_factory.mktemp("keys") / "keys").write_text(KEY)
    models = [byte_model(name=name) for name in STATES]
    with serving({"models": models, "ingress": {"api_keys_file": str(keys)}}, Troubled) as endpoint:
        assert endpoint.chat(model="ready", messages=say("Hello."), stream=True).status == 200
        for number in range(12):
            endpoint.send("/v1/chat/completions", {}, {"x-request-id": f"id-{number}-{'y' * 90}"})
        yield endpoint


@pytest.fixture
def page(browser, server):
    with visiting(browser, server.url, "/console") as page:
        sign_in(page, KEY)
        yield page


def test_each_model_shows_its_state_and_the_cause(page):
    expect(page.locator(".state")).to_have_text(["ready", "asleep", "starting", "failed"])
    expect(card(page, "asleep")).to_contain_text("The next request wakes it.")
    expect(card(page, "stuck")).to_contain_text("No GPU. Its last start failed: Killed.")
    expect(card(page, "broken")).to_contain_text(HTML)
    expect(page.locator("#totals")).to_contain_text("1 of 4")
    assert page.locator("img, .cause b").count() == 0


def test_the_arrow_keys_read_the_past_and_an_update_keeps_their_place(page):
    charts = card(page, "ready").get_by_role("slider")
    page.get_by_role("button", name="Forget key").press("Tab")
    expect(charts).to_be_focused()
    page.keyboard.press("Home")
    page.keyboard.press("ArrowRight")
    for _ in range(2):
        page.wait_for_event("requestfinished")
    expect(charts).to_be_focused()
    expect(charts).to_have_attribute("aria-valuenow", "1")
    expect(charts).to_have_attribute("aria-valuetext", re.compile(r"\d\d: Replicas \D, Queue 0"))
    page.keyboard.press("Escape")
    expect(charts).to_have_attribute("aria-valuetext", re.compile("Now: Replicas 2"))


def test_an_error_is_found_by_its_id_which_can_be_copied(page):
    page.get_by_role("button", name="Show all").press("Enter")
    expect(page.get_by_role("listitem").filter(has_text="id-0-")).to_be_visible()
    page.get_by_label("Find an error").fill(" ID-3- ")
    expect(page.get_by_role("listitem")).to_have_count(1)
    page.get_by_label("Copy the request id").press("Enter")
    assert clipboard(page) == f"id-3-{'y' * 90}"


def test_it_keeps_the_last_figures_while_the_server_is_away_and_then_recovers(page):
    page.route("**/console/data*", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect(page.locator("#freshness")).to_contain_text("As of")
    expect(card(page, "ready")).to_be_visible()
    page.unroute("**/console/data*")
    expect(page.locator("#freshness")).to_have_text("Live")
    expect(page.get_by_role("alert")).to_be_hidden()


def test_states_are_shown_without_figures(page, server):
    data = server.send("/console/data").json | {"time": None, "usage": [], "errors": []}
    data["models"] = [model | {"figures": None} for model in data["models"]]
    page.route("**/console/data*", lambda route: route.fulfill(json=data))
    expect(page.get_by_role("alert")).to_contain_text("figures are not available")
    expect(page.locator("#errors")).to_have_text("Not available.")
    expect(card(page, "broken")).to_contain_text("failed")


def test_a_pause_stops_the_requests(page):
    page.clock.install()
    page.get_by_label("Period", exact=True).select_option("1h")
    page.get_by_role("button", name="Pause").press("Enter")
    asked = []
    page.on("request", lambda request: asked.append(request.url))
    page.clock.run_for(60_000)
    expect(page.locator("#freshness")).to_contain_text("As of")
    assert asked == []
    with page.expect_request("**/console/data?span=1h"):
        page.get_by_role("button", name="Resume").press("Enter")


def test_the_key_outlasts_a_reload_until_it_is_forgotten(page):
    page.reload()
    page.get_by_role("button", name="Forget key").press("Enter")
    expect(page.get_by_label("API key")).to_be_focused()
    assert "asleep" not in page.locator("main").text_content()
    page.reload()
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type("wrong-ключ\n")
    expect(page.get_by_role("alert")).to_have_text("The server does not accept that key.")


def test_it_fits_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 640})
    expect(page.get_by_role("listitem").first).to_be_visible()
    assert [fits(page, part) for part in ("html", "#models", "#errors")] == [True] * 3
