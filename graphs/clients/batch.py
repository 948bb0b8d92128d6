"""What `beamsplit batch` does: uploads a file, follows its batch, and writes the results."""

import argparse
import hashlib
import heapq
import json
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import IO, Any, TypeVar

import httpx2
import openai
from openai.types import Batch, BatchRequestCounts
from tqdm import tqdm

from beamsplit.errors import ConfigError
from beamsplit.jobs.text import split_lines
from graphs.clients.remote import add_server_flags, forget_openai_variables
from graphs.verify.report import make_inert

T = TypeVar("T")

DIGEST = "beamsplit_sha256"
"""The key, in a batch's metadata, by which a later run of the command finds the batch."""
ENDED = ("completed", "failed", "expired", "cancelled")
CHAT = "/v1/chat/completions"
POLL_S = 0.5
RETRY_S = 2


def add_batch_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", type=Path, metavar="FILE", help="JSONL, as OpenAI's batches take")
    parser.add_argument(
        "-o", "--output", type=Path, metavar="FILE", help="default: FILE's stem and .results.jsonl"
    )
    parser.add_argument("--new", action="store_true", help="start a new batch, and rejoin none")
    add_server_flags(parser)


def batch(flags: argparse.Namespace) -> None:
    """Run a JSONL file of requests on a running server. Run it again to rejoin the same batch."""
    output: Path = flags.output or flags.file.with_name(f"{flags.file.stem}.results.jsonl")
    try:
        if (
            output.is_dir()
            or not output.parent.is_dir()
            or output.resolve() == flags.file.resolve()
        ):
            raise ConfigError(f"cannot write the results to {output}; choose another --output")
        with _connect(flags.url, flags.key) as client:
            ended = _follow(client, _find_or_start(client, flags.file, flags.new))
            if ended.status == "failed":
                raise ConfigError(_explain_failure(flags.file, ended))
            _outwait(lambda: _write_results(client, ended, output))
    except OSError as error:
        raise ConfigError(f"{error.filename or output}: {error.strerror}") from None
    except openai.APIConnectionError:
        raise ConfigError(
            f"cannot reach {flags.url}; give the server's address with --url"
        ) from None
    except openai.APIStatusError as error:
        told = error.body.get("message") if isinstance(error.body, dict) else error.message
        raise ConfigError(make_inert(f"HTTP {error.status_code}: {told}")) from None
    except KeyboardInterrupt:
        sys.exit("The batch goes on. Run the same command to rejoin it.")
    counts = _get_counts(ended)
    print(f"{counts.completed:,} succeeded and {counts.failed:,} failed. Results are in {output}")
    if counts.failed:
        sys.exit(1 if ended.status == "completed" else f"The batch was {ended.status}.")


def _connect(url: str, key: str) -> openai.OpenAI:
    forget_openai_variables()
    # A request to start a batch is not sent twice, since the first may have arrived.
    return openai.OpenAI(
        base_url=f"{url}/v1",
        api_key=key or "none",
        max_retries=0,
        http_client=httpx2.Client(trust_env=False, timeout=httpx2.Timeout(300, connect=10)),
    )


def _find_or_start(client: openai.OpenAI, path: Path, must_be_new: bool) -> Batch:
    with path.open("rb") as file:
        digest = hashlib.file_digest(file, "sha256").hexdigest()
        for earlier in () if must_be_new else client.batches.list(limit=100):
            if (earlier.metadata or {}).get(DIGEST) == digest and earlier.status != "failed":
                _say(f"Rejoining {earlier.id}, which has the same file. --new starts another.")
                return earlier
        file.seek(0)
        uploaded = client.files.create(file=(path.name, file), purpose="batch")
    try:
        started = client.batches.create(
            input_file_id=uploaded.id,
            endpoint=_read_endpoint(path),
            completion_window="24h",
            metadata={DIGEST: digest},
        )
    finally:
        # The batch holds its input for as long as it needs it.
        client.files.delete(uploaded.id)
    _say(f"Started {started.id}.")
    return started


def _read_endpoint(path: Path) -> Any:
    """Reads the first line's `url`. If that line is bad, the server says why."""
    with path.open("rb") as file, suppress(ValueError, LookupError, TypeError, RecursionError):
        for _, line in split_lines(file):
            return "/v1" + str(json.loads(line)["url"]).removeprefix("/v1")
    return CHAT


def _follow(client: openai.OpenAI, current: Batch) -> Batch:
    batch_id = current.id
    with tqdm(unit=" lines", initial=_count_done(current), smoothing=0.05, disable=None) as bar:
        while True:
            counts = _get_counts(current)
            bar.total = counts.total
            bar.set_postfix_str(f"{counts.failed:,} failed, {make_inert(current.status)}", False)
            bar.update(_count_done(current) - bar.n)
            if current.status in ENDED:
                return current
            time.sleep(POLL_S)
            current = _outwait(lambda: client.batches.retrieve(batch_id))


def _get_counts(current: Batch) -> BatchRequestCounts:
    return current.request_counts or BatchRequestCounts(total=0, completed=0, failed=0)


def _count_done(current: Batch) -> int:
    return (counts := _get_counts(current)).completed + counts.failed


def _outwait(call: Callable[[], T]) -> T:
    """Repeats a call while the server is away, since a batch outlives a restart."""
    is_told = False
    while True:
        try:
            return call()
        except openai.NotFoundError as error:
            # Until the application has started, Serve's proxy answers with a 404 in plain text.
            if isinstance(error.body, dict):
                raise
        except (openai.APIConnectionError, openai.InternalServerError, httpx2.TransportError):
            pass
        if not is_told:
            _say("The server does not answer. Waiting for it.")
        is_told = True
        time.sleep(RETRY_S)


def _write_results(client: openai.OpenAI, ended: Batch, output: Path) -> None:
    """Writes successes and failures together, in the order of the input's lines."""
    with ExitStack() as held:
        files: list[Iterator[bytes]] = []
        for file_id in filter(None, [ended.output_file_id, ended.error_file_id]):
            spool: IO[bytes] = held.enter_context(tempfile.TemporaryFile())
            with client.files.with_streaming_response.content(file_id) as download:
                spool.writelines(download.iter_bytes())
            spool.seek(0)
            files.append(spool)
        with output.open("wb") as file:
            file.writelines(heapq.merge(*files, key=lambda line: json.loads(line)["line"]))


def _explain_failure(path: Path, failed: Batch) -> str:
    problems = failed.errors.data if failed.errors else None
    lines = (
        f"{path}:{each.line or 1}: {make_inert(each.message or '')}" for each in problems or ()
    )
    return "\n".join(["nothing was run, because the file has bad lines:", *lines])


def _say(text: str) -> None:
    tqdm.write(make_inert(text), file=sys.stderr)
