"""Keeps gRPC's events flowing while the event loop is busy.

grpcio writes a byte to a socket for each event, and reads one for each pass of the loop. In a
burst the socket fills, at 278 bytes on Linux, and every call stops until 200 more passes have
run. Replies still end on the token channel, so under steady load their calls pile up in
memory. It has no setting for this, so its reader is swapped for one that empties the socket.
"""

import asyncio
import gc
import logging
import socket
from contextlib import suppress
from typing import Any

from grpc._cython import cygrpc

from deployments.internals.constants import USES_GRPC


def keep_grpc_flowing() -> None:
    if USES_GRPC and not read_wakeups_together():
        logging.getLogger(__name__).warning(
            "gRPC's event reader could not be replaced, so streams may pause in a burst."
        )


def read_wakeups_together() -> bool:
    """Swaps the reader. Returns False if gRPC runs on another loop, or is built otherwise.

    Call it as a replica starts. After that Serve freezes the collector, which hides the poller."""
    kind = getattr(cygrpc, "PollerCompletionQueue", None)
    if not hasattr(kind, "_handle_events"):
        return False
    loop = asyncio.get_running_loop()
    # Neither the poller, its sockets nor its table of loops has a name that Python can see.
    for poller in [found for found in gc.get_objects() if type(found) is kind]:
        parts = gc.get_referents(poller)
        readers = [p for p in parts if isinstance(p, socket.socket) and not p.getblocking()]
        if len(readers) == 1 and any(isinstance(p, dict) and loop in p for p in parts):
            loop.add_reader(readers[0], _wake, readers[0], poller, loop)
            return True
    return False


def _wake(end: socket.socket, poller: Any, loop: asyncio.AbstractEventLoop) -> None:
    # An event is queued before its byte is written, so none is missed.
    with suppress(BlockingIOError):
        # The handler reads one byte itself, and in older releases gives up if there is none.
        if extra := len(end.recv(4096, socket.MSG_PEEK)[1:]):
            end.recv(extra)
        poller._handle_events(loop)
