"""Where Serve listens: checks that it does as the config says, and says when the graph is ready."""

import os
import sys
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from ray.serve.config import HTTPOptions

from beamsplit.admission.states import ModelState
from beamsplit.errors import ConfigError
from deployments.cluster.snapshot import Snapshot
from deployments.internals.constants import ON_HEAD_NODE, USES_HAPROXY

# `beamsplit serve` sets this variable, because it prints a welcome of its own.
NO_READY_LINE = "BEAMSPLIT_NO_READY_LINE"


def find_ignored_tls(options: HTTPOptions, uses_haproxy: bool = USES_HAPROXY) -> str | None:
    """Says which TLS key of `http_options` Serve would not honour, if any."""
    if options.ssl_certfile and uses_haproxy:
        return (
            "http_options.ssl_certfile: HAProxy ignores it, and would serve plain HTTP. End TLS "
            'at a load balancer, or set RAY_SERVE_ENABLE_HA_PROXY to "0" under controller_options'
        )
    if options.ssl_ca_certs:
        return (
            "http_options.ssl_ca_certs: Serve never asks a client for its certificate, so this "
            "would keep nobody out. Remove it, and check certificates at a load balancer"
        )
    return None


def require_tls_honoured(options: HTTPOptions) -> None:
    if problem := find_ignored_tls(options):
        raise ConfigError(problem)


def format_url(options: HTTPOptions, prefix: str, node_ip: str) -> str:
    """Returns the server's URL, with `node_ip` in place of a host that means every interface."""
    host = node_ip if options.host in ("0.0.0.0", "::", None) else str(options.host)
    address = f"[{host}]" if ":" in host else host
    scheme = "https" if options.ssl_certfile else "http"
    return f"{scheme}://{address}:{options.port}{prefix}".rstrip("/")


@dataclass
class ReadyLine:
    """Prints one line when the whole graph is up. Ray forwards it to `serve run`'s terminal."""

    options: HTTPOptions
    replica_id: str
    read_states: Callable[[], Awaitable[dict[str, ModelState]]]
    note: str
    is_done: bool = False

    async def print_when_ready(self, snapshot: Snapshot) -> None:
        if self.is_done or NO_READY_LINE in os.environ:
            return
        states = await self.read_states()
        failed = [name for name, state in states.items() if state.state == "failed"]
        is_starting = any(state.state == "starting" for state in states.values())
        self.is_done = not is_starting and (bool(failed) or snapshot.status == "RUNNING")
        # Every ingress replica gets here, so only the new config's oldest one prints.
        current = [(r.created_at, r.id) for r in snapshot["ingress"].replicas if not r.is_outdated]
        if not (self.is_done and current and min(current)[1] == self.replica_id):
            return
        head = next(n for n in snapshot.nodes if ON_HEAD_NODE.keys() <= n["Resources"].keys())
        url = format_url(self.options, snapshot.route_prefix, head["NodeManagerAddress"])
        line = f"Beamsplit is ready at {url}/v1 with: {', '.join(states)}."
        if failed:
            line = f"Beamsplit is up at {url}/v1, but {', '.join(failed)} failed; see /status."
        # Serve turns `sys.stdout` into log records.
        print(f"{line} {self.note}".strip(), file=sys.__stdout__, flush=True)
