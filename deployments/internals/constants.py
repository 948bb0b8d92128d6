"""Ray's private constants and options."""

from typing import Any

from ray._common.constants import HEAD_NODE_RESOURCE_NAME
from ray.serve._private.constants import (
    RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S,
    RAY_SERVE_ENABLE_HA_PROXY,
    RAY_SERVE_USE_GRPC_BY_DEFAULT,
)

# Serve derives its mode from several variables, and has no public way to ask for the result.
USES_GRPC: bool = RAY_SERVE_USE_GRPC_BY_DEFAULT
USES_HAPROXY: bool = RAY_SERVE_ENABLE_HA_PROXY

# An ingress replica that is stopping takes new requests for this long.
INGRESS_LINGERS_S: float = RAY_SERVE_DIRECT_INGRESS_MIN_DRAINING_PERIOD_S

# gRPC calls are limited to 4 MiB. This handle option sends a call through the object store.
BY_REFERENCE: dict[str, Any] = {"_by_reference": True}

# Only the head node has this resource. Serve places its own controller with it.
ON_HEAD_NODE: dict[str, float] = {HEAD_NODE_RESOURCE_NAME: 0.001}

# For an `accelerator_type`, Ray asks a node for this share of the resource with this prefix.
ACCELERATOR_PREFIX, ACCELERATOR_SHARE = "accelerator_type:", 0.001

# The names of the processes without which a head node has stopped.
HEAD_PROCESSES = ("gcs_server", "raylet")

# If its home folder has this file, Ray reads its cloud from it, and asks no metadata address.
BOOTSTRAP_FILE = "ray_bootstrap_config.yaml"
