"""Copies a model's files from S3 or GCS into the model cache.

A revision here is a hash of the files' names and ETags. Each has a folder of its own, so files
that are replaced in the bucket never mix with the old ones.
"""

import hashlib
import json
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from filelock import FileLock
from huggingface_hub import constants

from beamsplit.errors import ConfigError

SCHEMES = ("s3://", "gs://")
LISTING = ".listing.json"
PIECE_BYTES = 16 * 2**20
PIECES_AT_ONCE = 16


class BucketFile(NamedTuple):
    name: str
    size: int
    e_tag: str


def is_bucket(source: str) -> bool:
    return source.startswith(SCHEMES)


def resolve_revision(source: str) -> str:
    """Lists the bucket, and returns the revision of what it holds now."""
    batches = _open(source).list()
    files = sorted((f["path"], f["size"], f["e_tag"]) for batch in batches for f in batch)
    if not files:
        raise FileNotFoundError(f"{source} holds no files")
    listing = json.dumps(files)
    revision = hashlib.sha256(listing.encode()).hexdigest()[:20]
    _write_once(_locate(source) / revision / LISTING, lambda draft: draft.write_text(listing))
    return revision


def has_file(source: str, revision: str | None, name: str) -> bool:
    return any(_locate(source).glob(f"{revision or '*'}/{name}"))


def fetch(source: str, revision: str | None, choose: Callable[[list[str]], Iterable[str]]) -> Path:
    """Copies the files that `choose` picks by name, unless they are here. Returns their folder."""
    folder = _locate(source) / (revision or resolve_revision(source))
    if not (folder / LISTING).exists() and resolve_revision(source) != revision:
        raise _refuse_change(source)
    files = {row[0]: BucketFile(*row) for row in json.loads((folder / LISTING).read_bytes())}
    for name in choose(list(files)):
        _write_once(folder / name, lambda draft: _copy(source, files[name], draft))  # noqa: B023
    return folder


def _copy(source: str, file: BucketFile, draft: Path) -> None:
    from obstore.exceptions import PreconditionError

    store = _open(source)

    def copy_piece(start: int) -> None:
        span = start, min(start + PIECE_BYTES, file.size)
        piece = store.get(file.name, options={"range": span, "if_match": file.e_tag}).bytes()
        with draft.open("r+b") as output:
            output.seek(start)
            output.write(piece)

    draft.write_bytes(b"")
    with ThreadPoolExecutor(PIECES_AT_ONCE) as threads:
        try:
            list(threads.map(copy_piece, range(0, file.size, PIECE_BYTES)))
        except PreconditionError:
            raise _refuse_change(source) from None


def _write_once(path: Path, write: Callable[[Path], object]) -> None:
    """Writes a file under a lock, and gives it its name only when it is whole."""
    if path.exists():
        return
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(f".{path.name}.draft")
    with FileLock(path.with_name(f".{path.name}.lock")):
        try:
            if not path.exists():
                write(draft)
                with draft.open("rb") as file:
                    os.fsync(file.fileno())
                draft.rename(path)
        finally:
            draft.unlink(missing_ok=True)


def _locate(source: str) -> Path:
    # The last name stays in the path, since vLLM reads a draft model's kind from its name.
    key = hashlib.sha256(source.rstrip("/").encode()).hexdigest()[:12]
    return Path(constants.HF_HOME, "buckets", f"{Path(source).name}-{key}")


def _open(source: str) -> Any:
    from obstore.store import from_url

    return from_url(source.rstrip("/"))


def _refuse_change(source: str) -> ConfigError:
    return ConfigError(
        f"the files in {source} are no longer those that this deploy began with; change the "
        "model's `version` to serve the new ones, and leave its `revision` unset"
    )
