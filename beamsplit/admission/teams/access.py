"""Decides whom a server admits, from its keys and the address that it listens on."""

import ipaddress
import socket
from typing import Literal

from beamsplit.admission.teams.operators import DEFAULT_VARIABLE, read_variable
from beamsplit.settings import IngressSettings

Access = Literal["keys", "anyone", "local", "nobody"]

NO_KEYS = (
    "This server listens beyond loopback and has no API key, so it admits nobody. "
    f"To give it one on a single machine, set {DEFAULT_VARIABLE} before Ray starts. "
    "A Ray cluster that is already running does not see a variable set on `serve run`: "
    "set ingress.api_keys_file to a file that every node has. "
    f"With `ray up`, put {DEFAULT_VARIABLE} in secrets.env. "
    "On Kubernetes, put api_keys in the secret `beamsplit`. "
    "Behind a gateway that checks keys itself, set ingress.allow_anonymous: true."
)


def decide_access(settings: IngressSettings, host: str) -> Access:
    if settings.teams_file or settings.api_keys_file or read_variable(settings):
        return "keys"
    if settings.allow_anonymous:
        return "anyone"
    return "local" if is_loopback(host) else "nobody"


def is_loopback(host: str) -> bool:
    """Whether a server that listens on `host` can be reached only from this machine."""
    try:
        addresses = [found[4][0] for found in socket.getaddrinfo(host, None)]
    except (OSError, UnicodeError):
        return False
    return bool(addresses) and all(ipaddress.ip_address(each).is_loopback for each in addresses)
