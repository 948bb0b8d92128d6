"""State that every ingress replica shares. `deployments.cluster.store` keeps it in actors."""

from functools import partial
from typing import Any, Protocol, TypeVar, cast

T = TypeVar("T")


class Shared(Protocol):
    async def call(self, kind: type, method: str, *arguments: object) -> Any:
        """Awaits `method` on the one object of class `kind`. It may raise `StoreDown`.

        The actor imports the class, so its module must be light. The object is made with no
        arguments, and is made anew if the actor dies or, `HeadDisk` apart, the code is upgraded."""


class SharedObjects:
    """Holds those objects in this process."""

    def __init__(self) -> None:
        self._objects: dict[type, Any] = {}

    async def call(self, kind: type, method: str, *arguments: object) -> Any:
        if kind not in self._objects:
            self._objects[kind] = kind()
        return await getattr(self._objects[kind], method)(*arguments)


class _Proxy:
    def __init__(self, shared: Shared, kind: type) -> None:
        self._call = partial(shared.call, kind)

    def __getattr__(self, method: str) -> Any:
        return partial(self._call, method)


def proxy(shared: Shared, kind: type[T]) -> T:
    """Stands in for the one object of class `kind`. Await its methods, and give no keywords."""
    return cast(T, _Proxy(shared, kind))
