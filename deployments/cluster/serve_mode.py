"""Finds out how much of Serve's fast path is on, and says how to turn on the rest."""

import logging
import os

from deployments.internals.constants import USES_GRPC, USES_HAPROXY


def find_serve_mode() -> str:
    missing = _find_missing_flags()
    return "default" if not (USES_GRPC or USES_HAPROXY) else "partial" if missing else "fast"


def log_serve_mode() -> None:
    log = logging.getLogger(__name__)
    log.info("Serve's mode is %r.", find_serve_mode())
    # A variable that is set to something else is the operator's choice.
    if unset := [
        f"{name}={value}" for name, value in _find_missing_flags().items() if name not in os.environ
    ]:
        log.warning(
            "Part of Serve's fast path is off. Set %s on every node before `ray start` or "
            "`serve run`. The controller_options block of serve_config.yaml sets Serve's own "
            "flags, but only when Serve starts: on a running cluster, `serve shutdown` first.",
            " ".join(unset),
        )


def _find_missing_flags() -> dict[str, str]:
    flags = {
        "RAY_SERVE_THROUGHPUT_OPTIMIZED": ("1", USES_GRPC),
        "RAY_SERVE_ENABLE_HA_PROXY": ("1", USES_HAPROXY),
        "RAY_worker_niceness": ("0", os.nice(0) <= 0),
    }
    return {name: value for name, (value, is_on) in flags.items() if not is_on}
