import pytest
from huggingface_hub import constants


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    """Where this test's conversions go."""
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))
    monkeypatch.setenv("HF_ASSETS_CACHE", str(tmp_path / "assets"))
    return tmp_path / "assets"
