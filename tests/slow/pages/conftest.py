import pytest


@pytest.fixture(scope="module")
def browser():
    from tests.support.browser import chromium

    with chromium() as started:
        yield started
