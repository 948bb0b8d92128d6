"""Settings for a replica's whole process, whose defaults suit a short script."""

import ctypes
import gc
import platform

from beamsplit.settings import MIB

# At Python's 700, a burst of requests is scanned again and again.
YOUNG_OBJECTS = 10_000
# From glibc's malloc.h.
M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD = -1, -2, -3


def collect_garbage_seldom() -> None:
    gc.set_threshold(YOUNG_OBJECTS)


def reuse_large_buffers() -> None:
    """glibc returns a photo's buffers to the kernel, and the next photo faults every page in."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        # Well under the 64 MiB of a thread's heap, or each thread would keep its peak for good.
        mallopt(M_MMAP_THRESHOLD, 16 * MIB)
        mallopt(M_TRIM_THRESHOLD, 48 * MIB)
        mallopt(M_TOP_PAD, 16 * MIB)
