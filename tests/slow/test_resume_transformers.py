"""Resumed replies on the transformers engine, with real weights."""

import pytest

from tests.suites.pauses import PauseContract
from tests.suites.resume import ResumeContract, cutting
from tests.support.downloads import SMOLLM


@pytest.fixture(scope="module")
def endpoint():
    model = {"source": SMOLLM, "engine": "transformers", "engine_args": {"dtype": "float32"}}
    with cutting(model) as endpoint:
        yield endpoint


class TestSmolLM2(ResumeContract, PauseContract):
    pass
