"""Writes the chart's schema, and the drain time that some files repeat: `make manifests`."""

import json
import math
import re
from pathlib import Path
from typing import Any, get_args, get_origin

from pydantic import BaseModel
from ray.serve.config import AutoscalingConfig
from ray.serve.schema import (
    DeploymentSchema,
    HTTPOptionsSchema,
    ServeApplicationSchema,
    ServeDeploySchema,
)

from beamsplit.settings import Settings
from deployments.ingress import EXTRA_DRAIN_S
from graphs.config import parse_config, read_yaml

ROOT = Path(__file__).parent.parent
SCHEMA = "kuberay/values.schema.json"
TYPES = {bool: "boolean", int: "number", str: "string", list: "array", dict: "object"}

Schema = dict[str, Any]


def generate_files(root: Path = ROOT) -> dict[str, str]:
    """Returns what each file should hold, by its path from `root`."""
    drain_s = parse_config(read_yaml(root / "serve_config.yaml")).settings.longest_stream_s
    times = {"DRAIN_TIMEOUT_S": drain_s, "HARD_STOP_AFTER_S": drain_s + EXTRA_DRAIN_S}
    files = {
        name: re.sub(
            rf"""({"|".join(times)})(=|: ["']?)\d+""",
            lambda found: f"{found[1]}{found[2]}{math.ceil(times[found[1]])}",
            (root / name).read_text("utf-8"),
        )
        for name in ("serve_config.yaml", "Dockerfile", "cluster.yaml")
    }
    return files | {SCHEMA: json.dumps(build_schema(root), indent=1) + "\n"}


def build_schema(root: Path) -> Schema:
    """Describes the values: those in values.yaml, and the keys of a Serve config."""
    args, scaling = _describe_keys(Settings), _describe_keys(AutoscalingConfig)
    deployment = _describe_keys(DeploymentSchema, autoscaling_config=scaling)
    application = _describe_keys(
        ServeApplicationSchema, args={}, deployments={"items": deployment}
    ) | {
        "if": {"properties": {"import_path": {"const": "graphs.app:build"}}},
        "then": {"properties": {"args": {"$ref": "#/properties/args"}}},
    }
    values = _describe_default(read_yaml(root / "kuberay/values.yaml"))["properties"]
    values["image"]["properties"]["tag"] = {"type": ["string", "integer"]}
    values |= {key: {} for key in ServeDeploySchema.model_fields} | {
        "applications": {"type": "array", "items": application},
        "http_options": _describe_keys(HTTPOptionsSchema),
        "kind": {"enum": ["RayService", "RayCluster"]},
        "args": args,
        "scaling": {"additionalProperties": scaling},
        "global": {},  # Helm gives this to a chart that another depends on.
    }
    return {"$schema": "http://json-schema.org/draft-07/schema#", **_close(values)}


def _describe_default(value: object) -> Schema:
    """A value must have its default's type, and a block that has keys takes no others."""
    if isinstance(value, dict) and value:
        return _close({key: _describe_default(item) for key, item in value.items()})
    return {"type": TYPES[type(value)]}


def _describe_keys(model: type[BaseModel], **overrides: Schema) -> Schema:
    """Lists a model's keys, at every depth. `beamsplit check` judges their values."""
    fields = model.model_fields.items()
    return _close({name: _describe_field(field.annotation) for name, field in fields} | overrides)


def _describe_field(annotation: Any) -> Schema:
    origin = get_origin(annotation)
    if origin is None and isinstance(annotation, type) and issubclass(annotation, BaseModel):
        return _describe_keys(annotation)
    inner = next(filter(None, map(_describe_field, get_args(annotation))), {})
    if inner and origin in (tuple, list, dict):
        return {"additionalProperties" if origin is dict else "items": inner}
    return inner


def _close(properties: Schema) -> Schema:
    return {"additionalProperties": False, "properties": properties}


if __name__ == "__main__":
    for path, content in generate_files().items():
        (ROOT / path).write_text(content, "utf-8")
