"""The real models that tests use. Each is fetched once, and then read offline."""

import os
from functools import cache
from pathlib import Path
from unittest import mock

from huggingface_hub import constants, hf_hub_download

from beamsplit import hub

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
SMOLVLM2 = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"

_STARTED_OFFLINE = constants.HF_HUB_OFFLINE


@cache
def downloaded(source, weights=True):
    if not Path(source).is_dir():
        with mock.patch.object(constants, "HF_HUB_OFFLINE", _STARTED_OFFLINE):
            # A mirror of the hub may name a newer commit than it holds, so a file is asked instead.
            commit = Path(hf_hub_download(source, "config.json")).parent.name
            (hub.fetch_all_files if weights else hub.fetch_small_files)(source, commit)
    return source


def go_offline():
    """Keeps this process and its children on the commits that were fetched."""
    os.environ["HF_HUB_OFFLINE"] = "1"
    constants.HF_HUB_OFFLINE = True
