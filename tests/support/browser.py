"""Headless Chromium, and what a person does with the pages in it."""

import shutil
from contextlib import contextmanager

import pytest

playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect
expect.set_options(timeout=90_000)

FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-background-networking"),
    *("--disable-component-update", "--disable-sync"),
]
HTML = "<img src=x onerror=alert(1)><b>bold</b> &amp;"


@contextmanager
def chromium():
    if not (program := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("chromium is not on PATH")
    with playwright.sync_playwright() as driver:
        yield driver.chromium.launch(executable_path=program, args=FLAGS)


@contextmanager
def visiting(browser, url, path=""):
    """The page must raise nothing, break none of its own policy, and ask no other host."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, urls, faults = context.new_page(), [], []
        page.on("request", lambda request: urls.append(request.url))
        page.on("pageerror", lambda error: faults.append(error))
        page.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.goto(url + path)
        yield page
    assert faults == []
    assert [each for each in urls if not each.startswith((url, "data:", "blob:"))] == []


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def replies(page):
    return page.locator(".assistant .text")


def attach(page, name, content, label=""):
    with page.expect_file_chooser() as chooser:
        page.get_by_role("button", name="Attach", exact=True).press("Enter")
    chooser.value.set_files({"name": name, "mimeType": label, "buffer": content})


def sign_in(page, key):
    """At the console, by keyboard alone."""
    expect(page.get_by_label("API key")).to_be_focused()
    page.keyboard.type(f"{key}\n")
    expect(page.get_by_role("heading", name="Models")).to_be_visible()


def card(page, model):
    return page.get_by_role("article").filter(
        has=page.get_by_role("heading", name=model, exact=True)
    )


def fits(page, part="html"):
    return page.locator(part).evaluate("node => node.scrollWidth <= node.clientWidth")


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")
