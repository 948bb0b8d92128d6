"""How `beamsplit serve` stops: one signal lets open requests finish, and a second ends them."""

import asyncio
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

import psutil
from ray import serve
from ray.serve.schema import ServeDeploySchema

from deployments.internals.constants import HEAD_PROCESSES
from deployments.internals.controller import deploy_config, read_application_details

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
POLL_S = 0.2
# An ingress that takes longer than this to end its requests is not waited for.
CUT_S = 5
# Nor is an engine that takes longer than this to shut down.
SHUTDOWN_S = 20


class Signals:
    """The first signal to stop interrupts the command. Later ones are only counted."""

    def __init__(self) -> None:
        self._count = 0
        for number in STOP_SIGNALS:
            signal.signal(number, self._receive)

    def _receive(self, *_: object) -> None:
        self._count += 1
        if self._count == 1:
            raise KeyboardInterrupt

    def run_until(self, count: int, step: Callable[[], object], limit_s: float) -> None:
        """Waits for the step to end, for `limit_s`, or until there have been `count` signals."""

        def try_step() -> None:
            # Ray may have had the signal too. Whatever is left of it is killed afterwards.
            with suppress(Exception):
                step()

        (thread := threading.Thread(target=try_step, daemon=True)).start()
        deadline = time.monotonic() + limit_s
        while thread.is_alive() and self._count < count and time.monotonic() < deadline:
            if not is_ray_running():
                return
            thread.join(POLL_S)


@contextmanager
def stop_gently(application: str, drain_s: float) -> Iterator[None]:
    """On an interrupt, drains the application and has its replicas shut their engines down."""
    signals = Signals()
    try:
        yield
    except KeyboardInterrupt:
        # The terminal may have gone, or the disk that takes the output may be full.
        with suppress(OSError):
            notice = f"Open requests have {drain_s:g} s to finish. Ctrl-C again ends them now."
            print(f"Stopping. {notice}", file=sys.stderr, flush=True)
        # Serve ties a handle to the first event loop that uses it, and complains if that one ends.
        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        signals.run_until(2, lambda: _stop_serving(application, drain_s, loop), drain_s + CUT_S)
        signals.run_until(3, lambda: _stop_serving(application, 0, loop), CUT_S)
        signals.run_until(3, lambda: _stop_replicas(application), SHUTDOWN_S)
        raise


def is_ray_running() -> bool:
    missing = set(HEAD_PROCESSES)
    for process in filter(_is_alive, psutil.Process().children()):
        with suppress(psutil.NoSuchProcess):
            missing.discard(process.name())
    return not missing


def _stop_serving(application: str, wait_s: float, loop: asyncio.AbstractEventLoop) -> None:
    async def ask_every_ingress() -> None:
        ingress = serve.get_deployment_handle("ingress", application)
        await ingress.broadcast("stop_serving", wait_s).results_async(return_exceptions=True)

    if "ingress" in _list_running_replicas(application).values():
        asyncio.run_coroutine_threadsafe(ask_every_ingress(), loop).result()


def _stop_replicas(application: str) -> None:
    """Has Serve stop them, which runs their destructors. One that is still loading has none."""
    pids = _list_running_replicas(application)
    running = [process for process in psutil.process_iter() if process.pid in pids]
    deploy_config(ServeDeploySchema(applications=[]))
    while any(map(_is_alive, running)):
        time.sleep(POLL_S)


def _list_running_replicas(application: str) -> dict[int, str]:
    """Returns the deployment of each replica's process."""
    return {
        replica["pid"]: name
        for name, details in read_application_details(application)["deployments"].items()
        for replica in details["replicas"]
        if replica["state"] != "STARTING" and replica.get("pid")
    }


def _is_alive(process: psutil.Process) -> bool:
    with suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    return False
