"""The playground in headless Chromium, used as a person would use it."""

import base64
import json
import re
import sys

import pytest

from tests.pictures import disc, encoded, lossless_clip
from tests.servers import KEY
from tests.slow.clients.programs import output_of
from tests.support.browser import HTML, attach, clipboard, expect, fits, replies, say, visiting
from tests.support.pdfs import pdf

GIVE_FILE = """([kind, base64]) => {
  const data = new DataTransfer();
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  data.items.add(new File([bytes], "picture.png", { type: "image/png" }));
  document.activeElement.dispatchEvent(kind === "paste"
    ? new ClipboardEvent(kind, { clipboardData: data, bubbles: true })
    : new DragEvent(kind, { dataTransfer: data, bubbles: true }));
}"""


@pytest.fixture
def page(browser, endpoint):
    """The playground with its key entered."""
    with visiting(browser, endpoint.url) as page:
        expect(page.get_by_role("alert")).to_contain_text("API key")
        expect(page.get_by_label("API key")).to_be_focused()
        page.keyboard.type(f"{KEY}\n")
        page.get_by_label("Model", exact=True).select_option("scripted")
        yield page


def give(page, kind, content):
    before = page.locator("#attached figure").count()
    page.evaluate(GIVE_FILE, [kind, base64.b64encode(content).decode()])
    expect(page.locator("#attached figure")).to_have_count(before + 1)


def test_a_real_model_describes_a_picture_and_its_cost_is_shown(page):
    page.get_by_label("Model", exact=True).select_option("auto")
    page.get_by_label("Temperature").fill("0")
    attach(page, "a.png", encoded(disc("red")))
    expect(page.locator("#attached img")).to_be_visible()
    say(page, "What colour is the circle?")
    expect(page.locator("figcaption")).to_have_text("67 tokens")
    expect(page.locator(".assistant h2")).to_have_text("vision")
    expect(replies(page)).to_contain_text("red", ignore_case=True)
    expect(page.locator(".stats")).to_have_text(re.compile(r"first token [\d,]+ ms.*tokens in"))


def test_images_can_be_pasted_dropped_and_removed(page):
    for kind in ("paste", "drop", "drop"):
        give(page, kind, encoded(disc("blue")))
    page.get_by_label("Remove image 2").click()
    say(page, "SAY(Two.)END")
    expect(page.locator("figcaption")).to_have_text(["67 tokens"] * 2)


def test_a_reply_streams_until_it_is_stopped_and_the_chat_goes_on(page):
    page.get_by_label("Max tokens").fill("8000")
    say(page, "Count.")
    expect(replies(page)).to_contain_text("0 1 2 3")
    page.keyboard.press("Escape")
    expect(page.locator(".stats")).to_contain_text("stopped")
    say(page, "SAY(one two three four five six seven eight nine ten)END")
    expect(replies(page).last).to_contain_text("nine ten")
    expect(page.locator(".stats").last).to_contain_text("tokens/s")


def test_a_clip_goes_to_the_model_that_takes_clips(page):
    page.get_by_label("Model", exact=True).select_option("video")
    page.get_by_label("Max tokens").fill("2")
    attach(page, "clip.mkv", lossless_clip([disc("red", (112, 112))] * 4, fps=2))
    expect(page.locator("#attached")).to_contain_text("Clip")
    say(page, "What happens?")
    expect(page.locator("figcaption")).to_have_text(re.compile(r"^[1-9]\d* tokens$"))
    expect(page.locator(".assistant h2")).to_have_text("video")


def test_a_pdf_is_read_and_its_name_stays_text(page):
    attach(page, f"{HTML}.pdf".replace("/", ""), pdf("One page.", "SAY(From page two.)END"))
    say(page, "What does it say?")
    expect(replies(page)).to_have_text("From page two.")
    expect(page.locator("figcaption")).to_have_text(
        re.compile(r"^\d{3} tokens, 2 pages as images$")
    )
    expect(page.locator("figure")).to_contain_text("<img src=x")
    assert page.locator("#log img").count() == 0


def test_markdown_is_drawn_and_the_markup_in_it_stays_text(page):
    say(page, f"SAY(**{HTML}**\n\n```html\n{HTML}\n```\n[Run](javascript:alert(1)))END")
    expect(page.locator(".stats")).to_be_visible()
    expect(replies(page).locator("strong")).to_have_text(HTML)
    expect(replies(page).locator("pre")).to_have_text(HTML)
    assert page.locator("#log img, #log b, #log a").count() == 0


def test_markup_in_a_models_name_and_in_its_error_stays_text(page):
    """The server allows no such name, so the list is changed on its way to the page."""
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": HTML}]}))
    page.reload()
    page.get_by_label("Model", exact=True).select_option(label=HTML)
    say(page, "Hello.")
    expect(page.get_by_role("alert")).to_contain_text(f"The model '{HTML}' does not exist")
    assert page.locator("img, b").count() == 0


def test_a_refused_turn_shows_why_and_returns_to_the_draft(page):
    give(page, "drop", b"not an image")
    say(page, "SAY(Fine.)END")
    expect(page.get_by_role("alert")).to_contain_text("picture.png")
    page.get_by_label("Remove image 1").click()
    page.keyboard.press("Enter")
    expect(replies(page)).to_have_text(["Fine."])


def test_a_call_is_shown_and_its_result_goes_back(page):
    page.get_by_label("Tool").select_option("required")
    call = json.dumps({"name": "get_weather", "arguments": {"city": "Oslo"}})
    say(page, f"SAY(<tool_call>\n{call}\n</tool_call>)END")
    expect(page.locator(".call .code")).to_have_text('get_weather {"city": "Oslo"}')
    expect(page.get_by_label("its result")).to_be_focused()
    page.keyboard.type("SAY(It snows.)END\n")
    expect(replies(page).last).to_have_text("It snows.")


@pytest.mark.parametrize("language", ["curl", "Python"])
def test_a_copied_request_runs_as_it_is(page, client_environment, tmp_path, language):
    runner = "sh" if language == "curl" else sys.executable
    awkward = '\'""" $(touch run) `touch run` $HOME \\n\nJSON\n🌍 \x7f\u2028 true'
    page.get_by_label("Tool").select_option("auto")
    page.get_by_label("Message").fill(f"SAY({awkward})END")
    page.get_by_role("button", name=language).click()
    expect(page.get_by_role("dialog")).to_contain_text("Copied")
    snippet = clipboard(page)
    assert KEY not in snippet
    said = output_of([runner], client_environment, input=snippet, cwd=tmp_path)
    if language == "curl":
        chunks = [json.loads(line[6:]) for line in said.split("\n") if line.startswith("data: {")]
        deltas = [choice["delta"] for chunk in chunks for choice in chunk["choices"]]
        said = "".join(delta.get("content", "") for delta in deltas)
    assert said.rstrip() == awkward
    assert not list(tmp_path.iterdir())


def test_it_fits_a_phone(page):
    page.set_viewport_size({"width": 320, "height": 640})
    give(page, "drop", encoded(disc("red", (2000, 100))))
    say(page, f"SAY({'wide' * 40})END")
    expect(page.locator(".stats")).to_be_attached()
    expect(page.get_by_role("button", name="Send")).to_be_in_viewport()
    for part in ("html", "aside", "#log"):
        assert fits(page, part), part


@pytest.mark.parametrize("path", ["/docs", "/redoc"])
def test_the_reference_pages_need_no_other_host(browser, endpoint, path):
    def refuse(route):
        elsewhere.append(route.request.url)
        route.abort()

    with browser.new_context() as context:
        page, elsewhere = context.new_page(), []
        context.route(lambda url: not url.startswith(endpoint.url), refuse)
        page.goto(endpoint.url + path)
        expect(page.get_by_text("Count Tokens").filter(visible=True).first).to_be_visible()
    assert elsewhere == []
