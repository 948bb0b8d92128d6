"""What a new user tries on the two pages, in Chromium, against the running graph."""

import base64
import json
import re

import pytest

from tests.pictures import disc, encoded
from tests.servers import KEY
from tests.support import browser as browsing
from tests.support.browser import attach, card, clipboard, expect, replies, say, sign_in, visiting

PASTE = """([text, picture]) => {
  const data = new DataTransfer();
  data.setData("text/plain", text);
  data.setData("text/html", "<table></table>");
  data.items.add(new File([atob(picture)], "image.png", { type: "image/png" }));
  return document.activeElement.dispatchEvent(
    new ClipboardEvent("paste", { clipboardData: data, bubbles: true, cancelable: true }));
}"""
CHUNK = {"model": "scripted", "choices": [{"delta": {"content": "Half a"}}]}


@pytest.fixture(scope="module")
def browser():
    with browsing.chromium() as started:
        yield started


@pytest.fixture
def page(browser, endpoint):
    with visiting(browser, endpoint.url) as page:
        expect(page.get_by_role("alert")).to_contain_text("needs an API key. Enter one")
        page.keyboard.type(f"{KEY}\n")
        page.get_by_label("Model", exact=True).select_option("scripted")
        yield page


def test_maths_is_typeset_and_right_to_left_blocks_read_rightly(page):
    maths = "$$\ny = a\n+ b x\n$$\n\nSo $a^*b^*$ costs $5 or $6."
    say(page, f"SAY({maths}\n\n# שלום\n\n- אחד one\n- שתיים\n\n| اسم | b |\n|-|-|\n| ج | d |)END")
    expect(page.locator(".stats")).to_be_visible()
    expect(replies(page).locator("math")).to_have_text(["y=a+bx", "a∗b∗"])  # noqa: RUF001
    expect(replies(page)).to_contain_text("costs $5 or $6.")
    for block in ("h3", "ul", "table"):
        expect(replies(page).locator(block)).to_have_css("direction", "rtl")
    expect(replies(page).locator("li")).to_have_count(2)


def test_a_chat_its_files_and_its_settings_survive_a_reload_and_back(page, endpoint):
    page.get_by_label("System prompt").fill("Be brief.")
    attach(page, "notes.txt", b"SAY(From the file.)END")
    say(page, "Read it.")
    expect(page.locator("figcaption")).to_have_text(re.compile(r"^\d+ tokens, read as text$"))
    page.get_by_label("Message").fill("A draft")
    page.reload()
    expect(replies(page)).to_have_text("From the file.")
    page.get_by_role("link", name="Console").click()
    expect(page.get_by_role("heading", name="Models")).to_be_visible()
    page.go_back()
    expect(page.locator("figure")).to_contain_text("notes.txt")
    expect(page.get_by_label("Message")).to_have_value("A draft")
    with page.expect_request("**/chat/completions") as sent:
        page.get_by_label("Message").press("Enter")
    body = sent.value.post_data_json
    assert [turn["role"] for turn in body["messages"]] == ["system", "user", "assistant", "user"]
    assert (body["model"], "file_data" in str(body["messages"][1])) == ("scripted", True)
    page.get_by_role("button", name="New chat").click()
    page.reload()
    expect(page.get_by_label("System prompt")).to_have_value("Be brief.")
    expect(page.locator("article")).to_have_count(0)


def test_a_double_click_sends_and_the_end_of_the_reply_leaves_the_focus_alone(page):
    page.get_by_label("Max tokens").fill("40")
    page.get_by_label("Message").fill("Count.")
    page.get_by_role("button", name="Send").dblclick(delay=30)
    page.get_by_label("API key").focus()
    expect(page.locator(".stats")).to_contain_text("cut at the token limit")
    expect(page.get_by_label("API key")).to_be_focused()


def test_pasted_cells_stay_text(page):
    page.get_by_label("Message").focus()
    picture = base64.b64encode(encoded(disc("red"))).decode()
    is_left_to_the_browser = page.evaluate(PASTE, ["a\tb\n1\t2", picture])
    assert is_left_to_the_browser


def test_a_broken_stream_is_not_called_stopped(page):
    page.route("**/chat/completions", lambda r: r.fulfill(body=f"data: {json.dumps(CHUNK)}\n\n"))
    say(page, "Hello.")
    expect(page.locator(".stats")).to_contain_text("broken off")
    expect(page.get_by_role("alert")).to_contain_text("closed before the reply ended")


def test_it_asks_for_a_schema_and_a_copy_follows_the_settings_on_screen(page):
    page.get_by_label("Reply format").select_option("schema")
    with page.expect_request("**/chat/completions") as sent:
        say(page, 'SAY({"city": "*Oslo*", "population": 1})END')
    assert (
        "city" in sent.value.post_data_json["response_format"]["json_schema"]["schema"]["required"]
    )
    expect(page.locator(".stats")).to_be_visible()
    expect(replies(page).locator("pre")).to_have_text('{"city": "*Oslo*", "population": 1}')
    page.get_by_label("Temperature").fill("0.3")
    page.get_by_role("button", name="curl").click()
    expect(page.get_by_role("dialog")).to_contain_text("Copied")
    assert '"temperature": 0.3' in clipboard(page)


def test_an_error_names_the_file_and_the_remedy(page):
    attach(page, "broken.pdf", b"%PDF-1.7 and no more")
    say(page, "Read it.")
    expect(page.get_by_role("alert")).to_contain_text(re.compile(r"broken\.pdf.*Remove that file"))
    expect(page.get_by_role("alert")).not_to_contain_text("messages[")


def test_a_model_that_is_failing_says_so_before_anything_is_sent(page):
    status = {"models": {"scripted": {"state": "failed", "detail": "Out of memory."}}}
    page.route("**/status", lambda route: route.fulfill(json=status))
    page.get_by_label("Model", exact=True).select_option("scripted")
    expect(page.get_by_role("status")).to_have_text("scripted has failed. Out of memory.")


def test_on_a_phone_a_wrong_key_is_named_and_the_right_one_closes_settings(browser, endpoint):
    with visiting(browser, endpoint.url, "/console") as page:
        page.set_viewport_size({"width": 360, "height": 640})
        page.get_by_role("link", name="Playground").click()
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type("wrong\n")
        expect(page.get_by_role("alert")).to_contain_text("does not accept that key")
        page.get_by_label("API key").fill(KEY)
        page.keyboard.press("Enter")
        expect(page.get_by_label("API key")).to_be_hidden()


def test_the_console_says_which_model_fails_and_why_and_gives_the_month(browser, endpoint):
    with visiting(browser, endpoint.url, "/console") as page:
        sign_in(page, KEY)
        # Earlier tests' requests count too, so enough must fail to matter beside them.
        earlier = sum(row["requests"] for row in endpoint.send("/console/data").json["usage"])
        for _ in range(3 + earlier // 10):
            crash = [{"role": "user", "content": "CRASH"}]
            assert endpoint.chat(model="scripted", messages=crash).status == 500
        health = page.locator("#health")
        expect(health).to_contain_text(re.compile(r"scripted failed \d+ of [\d,]+ requests"))
        expect(health).to_contain_text("RuntimeError in tests.scripted")
        expect(card(page, "scripted").locator(".state")).to_have_text("failing")
        assert "only the log may hold" not in page.content()

        page.reload()
        expect(page.locator("#bill")).to_contain_text("scripted")
        with page.expect_download() as download:
            page.get_by_role("button", name="Download CSV").click()
        assert "scripted" in download.value.path().read_text()
