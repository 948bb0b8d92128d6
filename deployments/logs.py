"""Sends Beamsplit's log records through Serve's handlers, which add the request's id."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from logging.handlers import MemoryHandler


def log_through_serve() -> None:
    for package in ("beamsplit", "deployments"):
        logging.getLogger(package).parent = logging.getLogger("ray.serve")


@contextmanager
def serve_log_kept() -> Iterator[None]:
    """Starting vLLM closes every log handler, and Serve's then forgets its file."""
    handlers = logging.getLogger("ray.serve").handlers
    targets = {each: each.target for each in handlers if isinstance(each, MemoryHandler)}
    try:
        yield
    finally:
        for handler, target in targets.items():
            handler.setTarget(target)
