"""How long a starting replica waits for the hub, by a clock that the test moves."""

from types import SimpleNamespace
from unittest.mock import Mock

import pytest
from huggingface_hub import constants

from beamsplit.hub import HubOutage
from beamsplit.settings import ModelSettings
from deployments.replica import startup

MINUTE = 60


@pytest.fixture
def download(monkeypatch, tmp_path):
    """Each attempt takes some minutes, fetches some files and fails. The one after them works."""
    clock = SimpleNamespace(now=0, monotonic=lambda: clock.now, sleep=lambda _: None)
    snapshot = tmp_path / "models--org--model" / "snapshots" / "commit"
    snapshot.mkdir(parents=True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(startup, "time", clock)
    monkeypatch.setattr(startup, "pin_revisions", lambda model: model)

    def run(*attempts):
        left = list(attempts)

        def attempt():
            if left:
                minutes, files = left.pop(0)
                clock.now += minutes * MINUTE
                for number in range(files):
                    (snapshot / f"{len(left)}-{number}.safetensors").touch()
                raise HubOutage("No answer.")

        monkeypatch.setattr(startup, "Checkpoint", lambda _: SimpleNamespace(download=attempt))
        return startup._download(ModelSettings(name="m", source="org/model"), Mock())

    return run


def test_a_long_download_outlives_outages_while_files_arrive(download):
    assert download((40, 3), (10, 0), (40, 1), (14, 0))


def test_it_gives_up_after_fifteen_minutes_with_no_new_file(download):
    with pytest.raises(HubOutage):
        download((40, 3), (10, 0), (6, 0))
