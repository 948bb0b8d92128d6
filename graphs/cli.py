"""The `beamsplit` command."""

import argparse
import os
import secrets
import sys
from importlib import import_module
from importlib.metadata import version

from beamsplit.errors import ConfigError
from beamsplit.hub import DiskFullError, HubOutage

CLIENT_COMMANDS = {
    "verify": "graphs.verify.command",
    "batch": "graphs.clients.batch",
    "usage": "graphs.clients.usage",
}
"""The commands that call a running server. Each module has `NAME` and `add_NAME_flags`."""
UVICORN = "deployments.uvicorn_internals"
# Ray reads these as it is imported.
LOCAL_RAY = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's own services listen on loopback
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",  # so do vLLM's
    "GLOO_SOCKET_IFNAME": "lo",  # and torch's, which would take the host name's address
    "NCCL_SOCKET_IFNAME": "lo",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",  # a replica that reserves no GPU still sees them
    "RAY_SERVE_THROUGHPUT_OPTIMIZED": "1",
    "RAY_SERVE_ENABLE_HA_PROXY": "0",  # it would open ports on every interface
    "RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH": f"{UVICORN}.ignore_upgrade_offers",
    "RAY_SERVE_FORCE_STOP_UNHEALTHY_REPLICAS": "1",  # a frozen replica would never drain
    "RAY_SERVE_REQUEST_PATH_LOG_BUFFER_SIZE": "1",
    "RAY_SERVE_CONTROL_LOOP_INTERVAL_S": "0.25",  # these two spare an idle graph's CPU
    "RAY_SERVE_METRICS_EXPORT_INTERVAL_MS": "1000",
    "RAY_worker_niceness": "0",  # or streams pause whenever Ray's own agents want the CPU
    "RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S": "0",  # it has drained before it is stopped
    "RAY_SERVE_MAX_PER_REPLICA_RETRY_COUNT": "1",  # someone is waiting to hear what went wrong
}


def main(arguments: list[str] | None = None) -> None:
    arguments = sys.argv[1:] if arguments is None else arguments
    # `check` may read a cluster, whose token can be in a file.
    token = {} if arguments[:1] == ["check"] else {"RAY_AUTH_TOKEN": secrets.token_hex(32)}
    for name, value in (LOCAL_RAY | token).items():
        os.environ.setdefault(name, value)
    try:
        flags, others = (parser := _build_parser(arguments)).parse_known_args(arguments)
        if others and not (getattr(flags, "model", None) and hasattr(flags, "engine")):
            parser.error(f"unrecognized arguments: {' '.join(others)}")
        flags.vllm_flags = others
        flags.run(flags)
    except (ConfigError, DiskFullError, HubOutage) as error:
        sys.exit(f"beamsplit: {error}")
    except KeyboardInterrupt:
        print("Stopped.")


def _build_parser(arguments: list[str]) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="beamsplit", description="Text, vision and embedding models behind one endpoint."
    )
    parser.add_argument("--version", action="version", version=version("beamsplit"))
    subparsers = parser.add_subparsers(required=True, metavar="COMMAND")
    # Ray and OpenAI's SDK are slow to import, and no command needs both.
    if not arguments or arguments[0] not in CLIENT_COMMANDS:
        _add_graph_commands(subparsers)
    if not arguments or arguments[0] not in subparsers.choices:
        for name, module_name in CLIENT_COMMANDS.items():
            run = getattr(module := import_module(module_name), name)
            command = subparsers.add_parser(name, help=run.__doc__, description=run.__doc__)
            command.set_defaults(run=run)
            getattr(module, f"add_{name}_flags")(command)
    return parser


def _add_graph_commands(subparsers: "argparse._SubParsersAction[argparse.ArgumentParser]") -> None:
    from graphs import commands, selection

    for run in (commands.serve, commands.download, commands.check):
        command = subparsers.add_parser(run.__name__, help=run.__doc__, description=run.__doc__)
        command.set_defaults(run=run)
        selection.add_flags(command)
    serve = subparsers.choices["serve"]
    serve.add_argument("--host", default="127.0.0.1", help="default: 127.0.0.1")
    serve.add_argument("--port", type=int, help="default: the config's, or 8000")
    subparsers.choices["check"].add_argument(
        "--against",
        metavar="FILE_OR_URL",
        help="say what deploying the config would restart, given the old config or the address of "
        "a cluster's dashboard",
    )


if __name__ == "__main__":
    main()
