"""Settings for a replica's whole process, whose defaults suit a short script."""

import ctypes
import gc
import logging
import platform
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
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
    drop_unwritable_logs()
    # Serve's log handlers add the request's id to each record.
    for package in ("beamsplit", "deployments"):
        logging.getLogger(package).parent = logging.getLogger("ray.serve")


def drop_unwritable_logs() -> None:
    """Has a full disk cost this process its logs and nothing else.

    Python reports each record that it cannot write on stderr, which Serve logs in turn, hundreds
    of levels deep. A `print` or a progress bar would raise."""
    report = logging.Handler.handleError

    def report_unless_unwritable(handler: logging.Handler, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            report(handler, record)

    logging.Handler.handleError = report_unless_unwritable  # type: ignore[method-assign, assignment]
    for stream in {sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__} - {None}:
        for name in ("write", "flush"):
            setattr(stream, name, _ignore_os_errors(getattr(stream, name)))


def _ignore_os_errors(write: Callable[..., object]) -> Callable[..., object]:
    def try_writing(*text: str) -> object:
        with suppress(OSError):
            return write(*text)
        return sum(map(len, text))

    return try_writing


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
    """Call this once everything is loaded, so that a full collection skips the libraries' objects.

    Going through them would hold up every stream."""
    gc.set_threshold(YOUNG_OBJECTS)
    gc.collect()
    gc.freeze()


def reuse_large_buffers() -> None:
    """Has glibc keep a photo's freed buffers, so that the next photo causes no page faults."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # Well under the 64 MiB of a thread's heap, or each thread would keep its peak for good.
        mallopt(M_MMAP_THRESHOLD, 16 * MIB)
        mallopt(M_TRIM_THRESHOLD, 48 * MIB)
        mallopt(M_TOP_PAD, 16 * MIB)
