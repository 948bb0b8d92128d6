"""The playground with replies and files that the default models do not give it."""

import re

import pytest

from tests.inprocess import serving
from tests.scripted import scripted_model
from tests.support.browser import HTML, attach, clipboard, expect, fits, replies, say, visiting
from tests.support.offices import word_file
from tests.support.pdfs import pdf, scanned
from tests.support.responses import THINKING_TEMPLATE, call


@pytest.fixture(scope="module")
def server():
    thinker = scripted_model("thinker", chat_template=THINKING_TEMPLATE)
    with serving({"models": [scripted_model(), thinker]}) as endpoint:
        yield endpoint


@pytest.fixture
def page(browser, server):
    with visiting(browser, server.url) as page:
        yield page


def test_reasoning_folds_away_opens_by_keyboard_and_goes_back_to_the_model(page):
    page.get_by_label("Model", exact=True).select_option("thinker")
    say(page, f"SAY(<think>*Hm*, {HTML}</think>Yes.)END")
    expect(page.locator(".stats")).to_be_visible()
    expect(replies(page)).to_have_text("Yes.")
    expect(page.locator(".reasoning em")).to_be_hidden()
    page.get_by_text(re.compile(r"Thought for [\d.]+ s")).press("Enter")
    expect(page.locator(".reasoning .markdown")).to_be_visible()
    expect(page.locator(".reasoning .markdown")).to_have_text(f"Hm, {HTML}")
    with page.expect_request("**/chat/completions") as sent:
        say(page, "SAY(Again.)END")
    assert sent.value.post_data_json["messages"][1]["reasoning_content"] == f"*Hm*, {HTML}"


def test_reasoning_with_no_answer_stays_open(page):
    page.get_by_label("Model", exact=True).select_option("thinker")
    page.get_by_label("Max tokens").fill("8")
    say(page, f"SAY(<think>{'Hm. ' * 20})END")
    expect(page.locator(".stats")).to_contain_text("cut at the token limit")
    expect(page.locator(".reasoning .markdown")).to_be_visible()


def test_several_calls_are_shown_as_text_and_each_gets_its_result(page):
    page.get_by_label("Tool").select_option("auto")
    page.get_by_label("Its definition").fill('[{"name": "a"}, {"function": {"name": "b"}}]')
    say(page, f"SAY({call('a', x=HTML)}\n{call('b')})END")
    expect(page.locator(".call .code")).to_have_text([f'a {{"x": "{HTML}"}}', "b {}"])
    expect(page.get_by_label("its result").first).to_be_focused()
    page.keyboard.type("one\t")
    page.keyboard.type("SAY(Both.)END\n")
    expect(replies(page).last).to_have_text("Both.")


def test_code_and_the_whole_reply_can_be_copied(page):
    text = "Run **this**:\n\n```sh\necho '<a>'\n\tls\n```"
    say(page, f"SAY({text})END")
    page.get_by_label("Copy the reply").press("Enter")
    assert clipboard(page) == text
    page.get_by_label("Copy the code").press("Enter")
    assert clipboard(page) == "echo '<a>'\n\tls"


@pytest.mark.parametrize(
    ("name", "label", "content"),
    [
        ("no extension", "", pdf("SAY(Read.)END")),
        ("main.ts", "video/mp2t", b"// SAY(Read.)END"),
        ("table.csv", "application/vnd.ms-excel", "SAY(Read.)END".encode("utf-16")),
        ("plan.docx", "", word_file("SAY(Read.)END")),
    ],
    ids=["pdf", "typescript", "csv", "word"],
)
def test_a_document_is_read_whatever_the_browser_calls_it(page, name, label, content):
    attach(page, name, content, label)
    say(page, "Look.")
    expect(replies(page)).to_have_text("Read.")
    expect(page.locator("figcaption")).to_have_text(re.compile(r"^\d+ tokens, read as text$"))


def test_it_says_when_a_page_cannot_be_read(page):
    attach(page, "a.pdf", pdf(scanned("cover"), "Text.", "SAY(Read.)END"))
    say(page, "Look.")
    expect(page.get_by_role("alert")).to_contain_text("no readable text on 1 of its 3 page(s)")


def test_an_empty_file_is_named_and_left_out(page):
    attach(page, "empty.pdf", b"")
    expect(page.get_by_role("alert")).to_have_text("empty.pdf is empty.")
    assert page.locator("#attached figure").count() == 0


def test_wide_code_and_tables_scroll_inside_a_phones_screen(page):
    page.set_viewport_size({"width": 320, "height": 640})
    say(page, f"SAY(```\n{'wide ' * 40}\n```\n{'|head' * 12}|\n{'|-' * 12}|)END")
    expect(page.locator(".stats")).to_be_attached()
    assert [fits(page, part) for part in ("html", "#log")] == [True, True]
    assert [fits(page, part) for part in ("pre", ".table")] == [False, False]
