"""Reads the status messages of Serve's deployments, which say some things only in English."""

import re


def find_cause(message: str) -> str:
    """Returns the exception at the end of the traceback that Serve reports."""
    plain = re.sub(r"\x1b\[[\d;]*m", "", message)
    found = re.findall(
        r"^(?:\w+\.)*(\w*(?:Error|Exception|Outage|Mistake)): (.+)$", plain, re.MULTILINE
    )
    if not found:
        return plain.strip()[-500:]
    kind, text = found[-1]
    return (
        str(text)
        if kind in ("ConfigError", "LikelyMistake", "FailedStartError")
        else f"{kind}: {text}"
    )


def spell_exception(kind: type[Exception]) -> str:
    """Returns the words with which the traceback that Serve reports names this kind."""
    return f"{kind.__module__}.{kind.__name__}: "


def reports_failed_start(message: str) -> bool:
    return "failed to start" in message


def reports_death(message: str) -> bool:
    """Whether a start ended with its process, and not with an exception."""
    return message.startswith(("ActorDiedError", "ActorUnavailableError", "OutOfMemoryError"))


def reports_slow_placement(message: str) -> bool:
    return "to be scheduled" in message
