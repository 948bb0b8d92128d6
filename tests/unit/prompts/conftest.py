import pytest

from tests.inprocess import serving
from tests.scripted import scripted_model
from tests.unit.prompts.learning.stand_ins import TEMPLATES, stand_in


@pytest.fixture(scope="package")
def every_model():
    """The HTTP application, with a weightless model for each real chat template."""
    models = [scripted_model(name, source=stand_in(name, text)) for name, text in TEMPLATES.items()]
    with serving({"models": models}) as endpoint:
        yield endpoint
