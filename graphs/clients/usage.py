"""What `beamsplit usage` does: prints a running server's usage for a period."""

import argparse
import sys

import httpx2

from beamsplit.errors import ConfigError
from graphs.clients.remote import add_server_flags
from graphs.verify.replies import parse_error
from graphs.verify.report import make_inert

QUERY_FLAGS = ("start", "end", "by", "format")


def add_usage_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--start", metavar="YYYY-MM-DD", help="default: the first of the month")
    parser.add_argument("--end", metavar="YYYY-MM-DD", help="included; default: today, in UTC")
    parser.add_argument("--by", metavar="COLUMNS", help="default: day,team,model,tier")
    parser.add_argument("--format", choices=("csv", "json"), default="csv", help="default: csv")
    add_server_flags(parser)


def usage(flags: argparse.Namespace) -> None:
    """Print a running server's requests, tokens and GPU-seconds, as CSV or JSON."""
    try:
        reply = httpx2.get(
            f"{flags.url}/usage",
            params={k: v for k in QUERY_FLAGS if (v := getattr(flags, k)) is not None},
            headers={"Authorization": f"Bearer {flags.key}"} if flags.key else {},
            timeout=httpx2.Timeout(300, connect=10),
            trust_env=False,
        )
    except httpx2.HTTPError:
        raise ConfigError(f"cannot reach {flags.url}; give its address with --url") from None
    if reply.status_code != 200 or flags.format not in reply.headers.get("content-type", ""):
        error = parse_error(reply.text)
        told = error.message if error else f"{flags.url}/usage did not answer as Beamsplit does"
        raise ConfigError(make_inert(f"HTTP {reply.status_code}: {told}"))
    sys.stdout.buffer.write(reply.content.removesuffix(b"\n") + b"\n")
