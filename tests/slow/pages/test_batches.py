"""The console shows a batch's progress."""

from tests.inprocess import serving
from tests.scripted import scripted_model
from tests.support.batches import GatedBackend, make_sayings, start_batch
from tests.support.browser import HTML, expect, fits, visiting


def test_the_console_follows_a_batch(browser):
    with (
        serving({"models": [scripted_model()]}, GatedBackend) as server,
        visiting(browser, server.url, "/console") as page,
    ):
        expect(page.get_by_role("heading", name="Models")).to_be_visible()
        expect(page.get_by_role("heading", name="Batches")).to_be_hidden()
        server.backend.allowed = 30
        batch = start_batch(server.client, make_sayings(100, model=HTML, max_tokens=1))
        row = page.get_by_role("row").filter(has_text=batch.id)
        expect(row.get_by_role("cell")).to_have_text(["", "in progress", "100", "30", "0"])
        expect(row).to_contain_text(HTML)
        page.set_viewport_size({"width": 360, "height": 700})
        assert fits(page)
