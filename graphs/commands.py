"""What `beamsplit serve`, `download` and `check` do."""

import argparse
import json
import pkgutil
import shlex
import socket
import sys
from contextlib import ExitStack

from beamsplit.admission.teams.access import decide_access
from beamsplit.admission.teams.operators import DEFAULT_VARIABLE, read_keys
from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.adapters import Adapters
from beamsplit.engines.protocol import require_installed
from beamsplit.errors import ConfigError
from beamsplit.pipeline.resolution.names import PURPOSES
from beamsplit.settings import Settings
from deployments.cluster.listening import find_ignored_tls, require_tls_honoured
from graphs import dialects, local
from graphs.changes import compare
from graphs.plan import plan, write_table
from graphs.preflight import find_mistakes, find_unfit_adapters
from graphs.selection import select
from graphs.stopping import stop_gently

QUESTION = "What is the capital of France?"
FIRST_REQUESTS: dict[str, dict[str, object]] = {
    "generate": {"messages": [{"role": "user", "content": QUESTION}]},
    "embed": {"input": QUESTION},
    "rerank": {"query": QUESTION, "documents": ["Rome is in Italy.", "Paris is its capital."]},
}


def serve(flags: argparse.Namespace) -> None:
    """Serve on this machine until interrupted."""
    config = select(flags)
    settings, host = config.settings, flags.host
    port = config.schema.http_options.port if flags.port is None else flags.port
    require_tls_honoured(config.http_options)
    for mistake in (*config.find_traps(), *find_mistakes(settings)):
        _warn(mistake)
    for model in settings.models:
        require_installed(model.engine)
    keys = read_keys(settings.ingress)
    _claim(host, port)
    if (access := decide_access(settings.ingress, host)) == "nobody":
        raise ConfigError(
            f"other machines can reach {host}, and there is no API key. Set {DEFAULT_VARIABLE}, "
            "or ingress.api_keys_file. Behind a gateway that checks keys, pass --allow-anonymous"
        )

    with local.run_cluster() as logs, ExitStack() as servers:
        local.require_resources(plan(config))
        _fetch(settings)
        for model in settings.models:
            if server := model.spec.server:
                servers.enter_context(pkgutil.resolve_name(server)(model, _warn))
        print(f"Loading the models. Logs are in {logs}")
        servers.enter_context(stop_gently(config.application.name, settings.longest_stream_s))
        url = local.deploy(config, host, port, keys, _warn)
        print(_write_welcome(url, settings, access == "keys"), flush=True)
        local.wait()


def download(flags: argparse.Namespace) -> None:
    """Fetch the models into the cache, for an image or an offline start."""
    _fetch(select(flags).settings)


def check(flags: argparse.Namespace) -> None:
    """Validate a config and show what it asks of a cluster and how its models call tools."""
    config = select(flags)
    print(write_table(plan(config)))
    for advice in config.give_advice():
        _warn(advice)
    found = [
        *config.find_traps(),
        *find_mistakes(config.settings),
        *find_unfit_adapters(config.settings),
    ]
    if problem := find_ignored_tls(config.http_options, config.uses_haproxy):
        found.append(problem)
    if not found:
        for model in config.settings.models:
            print("", *dialects.describe(model), sep="\n")
    # A file that only the cluster has counts as a mistake, and must not hide what would restart.
    if against := getattr(flags, "against", None):
        changes, warnings = compare(against, config)
        print(f"\n{changes}")
        for warning in warnings:
            _warn(warning)
    if found:
        raise ConfigError("\n".join(found))


def _fetch(settings: Settings) -> None:
    for model in settings.models:
        print(f"{model.name}: {model.source}", flush=True)
        (checkpoint := Checkpoint(model)).download()
        for fault in Adapters(checkpoint).faults.values():
            _warn(fault)


def _claim(host: str, port: int) -> None:
    """Checks that the address is free now, rather than after the models have loaded."""
    if not 0 < port < 65536:
        raise ConfigError(f"--port must be from 1 to 65535; got {port}")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except OSError as error:
        reason = str(error.strerror).partition(" (")[0]
        raise ConfigError(
            f"cannot listen on {host}:{port}: {reason}. Choose another --port or --host"
        ) from None


def _write_welcome(url: str, settings: Settings, keyed: bool) -> str:
    task = Checkpoint(settings.models[0]).task
    body = json.dumps({"model": settings.models[0].name, **FIRST_REQUESTS[task]})
    key = ' -H "Authorization: Bearer $YOUR_KEY"' if keyed else ""
    return (
        f"\nReady at {url}/v1 with: {', '.join(model.name for model in settings.models)}\n"
        f"In a browser, open {url}/playground\n\n"
        f"  curl {url}{PURPOSES[task][1]} -H 'Content-Type: application/json'{key} \\\n"
        f"    -d {shlex.quote(body)}\n\n"
        "Ctrl-C stops it."
    )


def _warn(message: str) -> None:
    print(f"beamsplit: warning: {message}", file=sys.stderr)
