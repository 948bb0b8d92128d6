"""What the commands that call a running server share: its address, and a key."""

import argparse
import os
from urllib.parse import urlsplit

KEY_VARIABLE = "BEAMSPLIT_API_KEY"
LOCAL_URL = "http://127.0.0.1:8000"


def add_server_flags(parser: argparse.ArgumentParser, url_flag: str = "--url") -> None:
    default = f"; default: {LOCAL_URL}" if url_flag.startswith("-") else ""
    parser.add_argument(
        url_flag,
        type=_parse_base_url,
        default=LOCAL_URL,
        metavar="URL",
        help=f"with or without /v1{default}",
    )
    parser.add_argument(
        "--key",
        type=_parse_key,
        default=os.environ.get(KEY_VARIABLE, ""),
        help=f"an API key; default: the variable {KEY_VARIABLE}",
    )


def forget_openai_variables() -> None:
    """The SDK would send what is meant for OpenAI, such as OPENAI_CUSTOM_HEADERS, to this URL."""
    for name in [name for name in os.environ if name.startswith("OPENAI_")]:
        del os.environ[name]


def _parse_base_url(text: str) -> str:
    try:
        url = urlsplit(text if "://" in text else f"http://{text}")
        valid = url.scheme in ("http", "https") and url.hostname and url.port != 0
        (url.hostname or "").encode("idna")
    except ValueError:
        valid = False
    if not valid:
        raise argparse.ArgumentTypeError(f"{text!r} is not a URL such as http://127.0.0.1:8000")
    if "@" in url.netloc:
        raise argparse.ArgumentTypeError("give the key with --key, not in the URL")
    return f"{url.scheme}://{url.netloc}{url.path.rstrip('/').removesuffix('/v1')}"


def _parse_key(text: str) -> str:
    if not (key := text.strip()).isprintable() or not key.isascii():
        raise argparse.ArgumentTypeError("a key is one line of ASCII text")
    return key
