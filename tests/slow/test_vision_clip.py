"""The real SmolVLM2 on the transformers engine."""

import pytest

from tests.inprocess import serving
from tests.suites import families
from tests.tiny_vision import SMOLVLM2


@pytest.fixture(scope="module")
def endpoint():
    model = {"name": "video", "source": SMOLVLM2, "engine": "transformers"}
    with serving({"models": [model]}) as server:
        yield server


class TestRealSmolVLM2(families.RealSmolVLM2):
    pass
