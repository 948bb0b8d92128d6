"""A full disk costs a replica its logs alone, and a download names it."""

import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest

from beamsplit import hub

pytestmark = pytest.mark.skipif(not Path("/dev/full").exists(), reason="it needs /dev/full")

# Serve's own logging, as a replica has it, with every file on a full device.
REPLICA = """
import logging, os, sys
from ray.serve._private.logging_utils import StreamToLogger
from deployments.replica.process import drop_unwritable_logs

results = os.fdopen(os.dup(1), "w")
for stream in (1, 2):
    os.dup2(os.open("/dev/full", os.O_WRONLY), stream)
logger, records = logging.getLogger("replica"), []
logger.addFilter(lambda record: records.append(record) or True)
logger.addHandler(logging.FileHandler("/dev/full"))
sys.stderr = StreamToLogger(logger, logging.ERROR, sys.stderr)
drop_unwritable_logs()
for _ in range(100):
    logger.error("a request")
    print("a progress bar" * 1000, flush=True)
print(len(records), file=results, flush=True)
os._exit(0)
"""


def test_a_line_that_cannot_be_written_raises_nothing_and_causes_no_more_lines():
    assert subprocess.check_output([sys.executable, "-c", REPLICA], timeout=120) == b"100\n"


@pytest.mark.parametrize(
    "error",
    [
        OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)),
        OSError(errno.EDQUOT, os.strerror(errno.EDQUOT)),
        RuntimeError("Data processing error: IO Error: No space left on device (os error 28)"),
    ],
)
def test_a_download_to_a_full_disk_is_no_outage_of_the_hub(monkeypatch, error):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(hub, "snapshot_download", fail)
    with pytest.raises(hub.DiskFullError, match=r"the disk that holds .* is full, so any/model"):
        hub.fetch_all_files("any/model")
