"""Leaves out Serve's line for each request, which repeats part of Beamsplit's own.

Serve's setting for this is in `logging_config`. Given for one deployment, that would replace the
operator's whole block, with its level and encoding.
"""

import logging

from ray.serve._private.logging_utils import log_access_log_filter


def drop_access_log() -> None:
    logging.getLogger("ray.serve").addFilter(log_access_log_filter)
