"""The cluster's key-value store, through which replicas report.

A replica takes no calls until it has started. The public alternative, an actor, costs a process.
"""

from ray.experimental import internal_kv

STORE_NAMESPACE = "beamsplit"


def write_key(key: str, value: bytes, overwrite: bool = True) -> None:
    internal_kv._internal_kv_put(key, value, overwrite, namespace=STORE_NAMESPACE)


def read_key(key: str) -> bytes | None:
    value: bytes | None = internal_kv._internal_kv_get(key, namespace=STORE_NAMESPACE)
    return value


def delete_key(key: str) -> None:
    internal_kv._internal_kv_del(key, namespace=STORE_NAMESPACE)


def list_keys(prefix: str) -> list[str]:
    keys = internal_kv._internal_kv_list(prefix, namespace=STORE_NAMESPACE)
    return [key.decode() for key in keys]
