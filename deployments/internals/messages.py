"""Reads the status messages of Serve's deployments, which say some things only in English."""

import re


def find_cause(message: str) -> str:
    """Returns the exception at the end of the traceback that Serve reports."""
    plain = re.sub(r"\x1b\[[\d;]*m", "", message)
    found = re.findall(r"^(?:\w+\.)*(\w*(?:Error|Exception|Outage)): (.+)$", plain, re.MULTILINE)
    if not found:
        return plain.strip()[-500:]
    kind, text = found[-1]
    return str(text) if kind == "ConfigError" else f"{kind}: {text}"


def reports_failed_start(message: str) -> bool:
    return "failed to start" in message


def reports_slow_placement(message: str) -> bool:
    return "to be scheduled" in message
