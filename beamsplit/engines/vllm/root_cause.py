"""Brings the reason for a failed start out of vLLM's processes, which only log it."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

CONFIG_VARIABLE = "VLLM_LOGGING_CONFIG_PATH"
NO_CAUSE = "it logged no cause. A process that is killed, as for lack of memory, logs none"


class StartError(RuntimeError):
    """vLLM could not start, for the reason in the message."""


class CauseHandler(logging.Handler):
    """Runs in each of vLLM's processes. Only the first to fail writes the file."""

    def __init__(self, path: str) -> None:
        super().__init__(logging.ERROR)
        self._path = Path(path)

    def emit(self, record: logging.LogRecord) -> None:
        if record.exc_info and (error := record.exc_info[1]) and "to start" in str(record.msg):
            with suppress(OSError), self._path.open("x", encoding="utf-8") as file:
                file.write(" ".join(f"{type(error).__name__}: {error}".split()))


@contextmanager
def raise_root_cause() -> Iterator[None]:
    """Raises the root cause of a failed start of vLLM within the block.

    An operator's own logging config is left alone."""
    # vLLM may import this module for its handler while it is itself half imported.
    from beamsplit.engines.vllm.internals import extend_logging_config

    if CONFIG_VARIABLE in os.environ:
        yield
        return
    folder = Path(tempfile.mkdtemp(prefix="beamsplit-vllm-"))
    cause, config = folder / "cause", folder / "logging.json"
    handler = {"()": f"{__name__}.{CauseHandler.__name__}", "path": str(cause)}
    config.write_text(json.dumps(extend_logging_config(handler)))
    os.environ[CONFIG_VARIABLE] = str(config)
    try:
        yield
    except RuntimeError as error:
        if "root cause above" not in str(error):
            raise
        why = cause.read_text("utf-8") if cause.exists() else NO_CAUSE
        raise StartError(f"vLLM could not start: {why}") from None
    finally:
        del os.environ[CONFIG_VARIABLE]
        shutil.rmtree(folder)
