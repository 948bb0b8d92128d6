"""Sees that a model's TGI server is up, starting it in Docker if asked to. Never in a replica."""

import threading
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from huggingface_hub import get_token

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.tgi.server import is_healthy
from beamsplit.engines.tgi.spec import TgiArgs
from beamsplit.errors import ConfigError
from beamsplit.settings import ModelSettings

POLL_S = 0.5
LOG_LINES = 20


@contextmanager
def run_tgi(model: ModelSettings, warn: Callable[[str], None]) -> Iterator[None]:
    """Runs TGI for the length of the block. A server that was there already is left as it is."""
    args = TgiArgs.model_validate(model.engine_args)
    if is_healthy(args):
        yield
        return
    if not args.launch:
        raise ConfigError(
            f"no healthy TGI server is at {args.endpoint}; start one, or pass --launch "
            "(engine_args.launch) to have it started in Docker"
        )
    with _run_container(model, args) as container:
        print(f"Waiting for TGI in container {container.short_id}.", flush=True)
        _wait(container, args)
        with _watch(container, warn):
            yield


@contextmanager
def _run_container(model: ModelSettings, args: TgiArgs) -> Iterator[Any]:
    if find_spec("docker") is None:
        raise ConfigError("launching TGI needs `pip install '.[docker]'` in Beamsplit's checkout")
    import docker

    options = _make_options(model, args)
    with _explain_failure():
        client = docker.from_env()
    with closing(client):
        with _explain_failure():
            try:
                client.images.get(args.image)
            except docker.errors.ImageNotFound:
                print(f"Pulling {args.image}.", flush=True)
                client.images.pull(args.image)
            # Not `run`, which would lose hold of a container that failed to start.
            container = client.containers.create(args.image, **options)
        try:
            with _explain_failure():
                container.start()
            yield container
        finally:
            with _explain_failure(), suppress(docker.errors.NotFound):
                container.remove(force=True)


def _make_options(model: ModelSettings, args: TgiArgs) -> dict[str, Any]:
    from docker.types import DeviceRequest, Mount

    if (local := Path(model.source).expanduser()).is_dir():
        model_id, mount = "/model", Mount("/model", str(local.resolve()), "bind", read_only=True)
        token = None
    else:
        cache = Path(args.model_cache).expanduser().resolve()
        with _explain_failure():
            cache.mkdir(parents=True, exist_ok=True)
        model_id, mount, token = model.source, Mount("/data", str(cache), "bind"), get_token()
    length = Checkpoint(model).max_model_len
    command = ["--model-id", model_id, "--max-total-tokens", str(length)]
    # Left alone, TGI 2.0 takes prompts of only 4,095 tokens.
    command += ["--max-input-tokens", str(length - 1)]
    command += ["--revision", model.revision] if model.revision else []
    command += ["--trust-remote-code"] if model.trust_remote_code else []
    address = urlsplit(args.endpoint)
    host = "127.0.0.1" if address.hostname == "localhost" else address.hostname
    return {
        "command": command,
        "detach": True,
        "ports": {"80/tcp": (host, address.port or 80)},
        "mounts": [mount],
        "environment": {"HF_TOKEN": token, "HUGGING_FACE_HUB_TOKEN": token} if token else {},
        "device_requests": [DeviceRequest(count=-1, capabilities=[["gpu"]])],
        "shm_size": "1g",
    }


def _wait(container: Any, args: TgiArgs) -> None:
    deadline = time.monotonic() + args.startup_timeout_s
    while not is_healthy(args):
        with _explain_failure():
            fault = _explain_death(container)
            if not fault and time.monotonic() > deadline:
                fault = (
                    f"TGI was not healthy after {args.startup_timeout_s:g} s; "
                    "raise --startup-timeout (engine_args.startup_timeout_s)"
                )
            if fault:
                log = container.logs(tail=LOG_LINES).decode(errors="replace")
                raise ConfigError(f"{fault}. Its log ends:\n{log}")
        time.sleep(POLL_S)


@contextmanager
def _watch(container: Any, warn: Callable[[str], None]) -> Iterator[None]:
    """Tells the operator of a later crash. The other models carry on."""
    done = threading.Event()

    def watch() -> None:
        while not done.wait(POLL_S):
            with suppress(OSError):
                if fault := _explain_death(container):
                    warn(f"{fault}; see `docker logs {container.short_id}` before you restart")
                    return

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    try:
        yield
    finally:
        done.set()
        watcher.join()


def _explain_death(container: Any) -> str | None:
    container.reload()
    if container.status not in ("exited", "dead"):
        return None
    return f"TGI's container exited with status {container.attrs['State']['ExitCode']}"


@contextmanager
def _explain_failure() -> Iterator[None]:
    from docker.errors import DockerException

    try:
        yield
    except (DockerException, OSError) as error:
        raise ConfigError(f"Docker could not run TGI: {error}") from None
