"""Settings for a replica's whole process, whose defaults suit a short script."""

import ctypes
import gc
import logging
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import MemoryHandler

from beamsplit.settings import MIB
from deployments.internals.replicas import keep_replica_port_local

# At Python's 700, a burst of requests is scanned again and again.
YOUNG_OBJECTS = 10_000
# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3


def set_up_process() -> None:
    """Does what every replica must do first."""
    keep_replica_port_local()
    # Serve's log handlers add the request's id to each record.
    for package in ("beamsplit", "deployments"):
        logging.getLogger(package).parent = logging.getLogger("ray.serve")


@contextmanager
def keep_serve_log() -> Iterator[None]:
    """Reconnects Serve's log to its file afterwards, since starting vLLM closes every handler."""
    handlers = logging.getLogger("ray.serve").handlers
    targets = {each: each.target for each in handlers if isinstance(each, MemoryHandler)}
    try:
        yield
    finally:
        for handler, target in targets.items():
            handler.setTarget(target)


def collect_garbage_seldom() -> None:
    gc.set_threshold(YOUNG_OBJECTS)


def reuse_large_buffers() -> None:
    """Has glibc keep a photo's freed buffers, so that the next photo causes no page faults."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # Well under the 64 MiB of a thread's heap, or each thread would keep its peak for good.
        mallopt(M_MMAP_THRESHOLD, 16 * MIB)
        mallopt(M_TRIM_THRESHOLD, 48 * MIB)
        mallopt(M_TOP_PAD, 16 * MIB)
