"""Finds out what a TGI server is: whether it is up, its limits, and how it tokenises. It blocks."""

import json
import os
import time
import urllib.request
from dataclasses import dataclass
from http.client import HTTPException
from typing import Any
from urllib.error import HTTPError

from beamsplit.engines.tgi.spec import TgiArgs
from beamsplit.errors import ConfigError

TIMEOUT_S = 5
RETRY_S = 1
PROBE = "Seven quiet harbours"


@dataclass(frozen=True)
class Server:
    max_input_tokens: int
    max_total_tokens: int
    max_stop_sequences: int
    max_best_of: int
    adds_bos: bool


def make_headers(args: TgiArgs) -> dict[str, str]:
    usual = {"Content-Type": "application/json"}
    if args.api_key_env is None:
        return usual
    if not (key := os.environ.get(args.api_key_env, "").strip()):
        raise ConfigError(f"engine_args.api_key_env names {args.api_key_env}, which is not set")
    return usual | {"Authorization": f"Bearer {key}"}


def is_healthy(args: TgiArgs) -> bool:
    try:
        _call(args, "/health")
    except (OSError, HTTPException):
        return False
    return True


def wait_until_healthy(args: TgiArgs) -> None:
    deadline = time.monotonic() + args.startup_timeout_s
    while not is_healthy(args):
        if time.monotonic() > deadline:
            raise ConfigError(
                f"no healthy TGI server was at {args.endpoint} after {args.startup_timeout_s:g} s; "
                "check engine_args.endpoint"
            )
        time.sleep(RETRY_S)


def describe(args: TgiArgs, tokenizer: Any) -> Server:
    try:
        info = json.loads(_call(args, "/info"))
        ids = _probe(args, tokenizer)
        server = Server(
            info.get("max_input_tokens") or info["max_input_length"],  # 3.x, or 2.0
            info["max_total_tokens"],
            info["max_stop_sequences"],
            info["max_best_of"],
            adds_bos=ids[:1] == [tokenizer.bos_token_id],
        )
    except (OSError, HTTPException, ValueError, LookupError, TypeError, AttributeError) as error:
        refused = isinstance(error, HTTPError) and error.code in (401, 403)
        raise ConfigError(
            f"{args.endpoint} does not answer as TGI does ({error!r}); "
            f"check engine_args.{'api_key_env' if refused else 'endpoint'}"
        ) from None
    # Replies are rebuilt from token ids, so both ends must have one vocabulary.
    if tokenizer.decode(ids, skip_special_tokens=True).strip() != PROBE:
        raise ConfigError(
            f"TGI at {args.endpoint} serves {info.get('model_id')!r}, whose tokenizer is not this "
            "model's; set `source` to that model"
        )
    return server


def _probe(args: TgiArgs, tokenizer: Any) -> list[int]:
    try:
        return [token["id"] for token in json.loads(_call(args, "/tokenize", {"inputs": PROBE}))]
    except HTTPError as error:
        if error.code != 404:  # It has no fast tokenizer, and uses the checkpoint's slow one.
            raise
        return list(tokenizer.encode(PROBE))


def _call(args: TgiArgs, path: str, body: object = None) -> bytes:
    request = urllib.request.Request(
        args.endpoint + path, json.dumps(body).encode() if body else None
    )
    for name, value in make_headers(args).items():
        request.add_unredirected_header(name, value)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(request, timeout=TIMEOUT_S) as response:
        return bytes(response.read())
