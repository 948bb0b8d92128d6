import pytest

from tests.support import tiny_legacy


@pytest.fixture(scope="session")
def functionary(tmp_path_factory):
    return tiny_legacy.functionary(tmp_path_factory.mktemp("functionary"))
