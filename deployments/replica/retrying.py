"""Has a replica that fails to start be tried again, and says how soon."""

from collections.abc import Callable
from contextlib import suppress

from ray import serve
from ray.exceptions import RayError

from beamsplit.errors import ConfigError
from deployments.cluster.records import FailedStart, Records
from deployments.internals.messages import spell_exception
from deployments.internals.retries import keep_retrying

# The pause after a failed start doubles from 2 s up to this.
LONGEST_PAUSE_S = 30
# Trying a fault of a model's config again helps only if someone has mended the node meanwhile.
CONFIG_PAUSE_S = 600


def retry_if_start_fails() -> None:
    """Call this first in a replica's start. It blocks."""
    context = serve.get_replica_context()
    key = Records(context.app_name, FailedStart).make_key(context.deployment)
    is_vital = context.deployment == "ingress"
    # A replica can start while the controller is down. The next one asks it again.
    with suppress(RayError):
        keep_retrying(
            context.app_name, context.deployment, key, make_pause_rule(is_vital), is_vital
        )


def forget_failed_starts() -> None:
    """Call this once the replica has started. It blocks."""
    context = serve.get_replica_context()
    Records(context.app_name, FailedStart).delete(context.deployment)


def make_pause_rule(is_vital: bool = False) -> Callable[[int, str, bool], float]:
    """Returns the rule as a closure, which is how `keep_retrying` needs it."""
    final = spell_exception(ConfigError)

    def choose_pause(failures: int, message: str, has_ever_started: bool) -> float:
        # The ingress gets no long pause: its fault is often a key file, mended with no new config.
        if final in message and not (has_ever_started or is_vital):
            return CONFIG_PAUSE_S
        return min(2.0 ** min(failures, 10), LONGEST_PAUSE_S)

    return choose_pause
