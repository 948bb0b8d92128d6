"""What replicas and ingresses know of requests that crash replicas, in the key-value store.

Every method is a short blocking call to the head node. A request is named by a hash of its content.
"""

import time
from typing import Literal

from deployments.internals.kv import delete_key, list_keys, read_key, write_key

Verdict = Literal["suspect", "refused"]


class Verdicts:
    def __init__(self, application: str) -> None:
        self._trials, self._prefix = f"{application}/Trial", f"{application}/Verdict"

    def write_trial(self, replica: str, suspect: str) -> None:
        """Records the suspect that is on trial at this replica, or "" for none."""
        if suspect:
            write_key(f"{self._trials}/{replica}", suspect.encode())
        else:
            delete_key(f"{self._trials}/{replica}")

    def read_trial(self, replica: str) -> str:
        return (read_key(f"{self._trials}/{replica}") or b"").decode()

    def add(self, verdict: Verdict, request: str, until: float) -> None:
        # The key says everything, so that one call reads all the verdicts.
        write_key(f"{self._prefix}/{verdict}/{request}/{until}", b"")

    def remove(self, verdict: Verdict, request: str) -> None:
        for key in list_keys(f"{self._prefix}/{verdict}/{request}/"):
            delete_key(key)

    def read(self) -> dict[str, dict[str, float]]:
        """Returns each verdict's requests, with when it ends for each. It deletes ended ones."""
        found: dict[str, dict[str, float]] = {"suspect": {}, "refused": {}}
        for key in list_keys(f"{self._prefix}/"):
            verdict, request, until = key.split("/")[-3:]
            if float(until) > time.time():
                found[verdict][request] = float(until)
            else:
                delete_key(key)
        return found
