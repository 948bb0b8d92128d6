"""Reads a Serve config file, and finds the mistakes that Serve would let pass."""

from collections.abc import Iterator
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path
from typing import Any

import yaml
from pydantic import BaseModel
from ray.serve.config import AutoscalingConfig, AutoscalingPolicy, HTTPOptions
from ray.serve.schema import (
    DeploymentSchema,
    HTTPOptionsSchema,
    ServeApplicationSchema,
    ServeDeploySchema,
)

from beamsplit.errors import ConfigError
from beamsplit.settings import Settings, parse_settings, suggest, validate
from deployments.autoscaling import POLICY, Targets
from deployments.sharing.planner import Timing
from deployments.sharing.policy import SHARING_POLICY

IMPORT_PATH = "graphs.app:build"
DEFAULT_CONFIG = Path(str(files("graphs") / "default.yaml"))
SCALING_BOUNDS = ("min_replicas", "max_replicas")
REQUEST_TARGET = "target_ongoing_requests"

Yaml = dict[str, Any]


@dataclass(frozen=True)
class Config:
    schema: ServeDeploySchema
    settings: Settings

    @property
    def application(self) -> ServeApplicationSchema:
        return next(app for app in self.schema.applications if app.import_path == IMPORT_PATH)

    @property
    def overrides(self) -> dict[str, Yaml]:
        """What the file sets for each deployment, by name."""
        blocks = self.application.deployments
        return {block.name: block.model_dump(exclude_unset=True) for block in blocks}

    @property
    def could_share_gpus(self) -> bool:
        blocks = [self.overrides.get(m.name, {}) for m in self.settings.models if m.gpus]
        fewest = [(block.get("autoscaling_config") or {}).get("min_replicas") for block in blocks]
        return len(fewest) > 1 and 0 in fewest

    @property
    def http_options(self) -> HTTPOptions:
        return HTTPOptions(**self.schema.http_options.model_dump(exclude_unset=True))

    @property
    def uses_haproxy(self) -> bool:
        options = self.schema.controller_options
        flags = ((options and options.runtime_env) or {}).get("env_vars", {})
        return bool(flags.get("RAY_SERVE_ENABLE_HA_PROXY") == "1")

    def find_traps(self) -> Iterator[str]:
        """Yields a warning for each setting that Serve accepts but does not apply as it reads."""
        for name, block in self.overrides.items():
            scaling = block.get("autoscaling_config") or {}
            by_slots = read_slot_usage(scaling) is not None
            if by_slots and REQUEST_TARGET in scaling:
                yield (
                    f"deployment {name!r}: the policy's target_slot_usage takes the place of "
                    f"{REQUEST_TARGET}; remove one of them"
                )
            needed = SCALING_BOUNDS if by_slots else (*SCALING_BOUNDS, REQUEST_TARGET)
            if scaling and (missing := [key for key in needed if key not in scaling]):
                yield (
                    f"deployment {name!r}: autoscaling_config lacks {' and '.join(missing)}. "
                    "Serve replaces the block whole and would use its own defaults; state them"
                )
            if "num_replicas" in block:
                yield (
                    f"deployment {name!r}: every deployment autoscales, so num_replicas does not "
                    "apply; set min_replicas and max_replicas in autoscaling_config"
                )
            if "ray_actor_options" in block:
                yield (
                    f"deployment {name!r}: ray_actor_options replaces its resources whole, GPUs "
                    "included; use `resources` under args"
                )

    def give_advice(self) -> Iterator[str]:
        """Yields a hint for each setting that works, but for which a better one exists."""
        if self.could_share_gpus and not self.application.autoscaling_policy:
            yield (
                "a model that sleeps keeps its GPU until its downscale delay ends, even if another "
                "waits. To share GPUs, add this to the application: "
                f"autoscaling_policy: {{policy_function: '{SHARING_POLICY}'}}"
            )
        for model in self.settings.models:
            block = self.overrides.get(model.name, {}).get("autoscaling_config")
            scaling = AutoscalingConfig(**block or {})
            grows = scaling.max_replicas > max(1, scaling.min_replicas)
            if grows and model.spec.loads_weights and scaling.policy.is_default_policy_function():
                yield (
                    f"deployment {model.name!r} scales on its requests alone. To count queued "
                    "tokens and KV-cache use too, add this to its autoscaling_config: "
                    f"policy: {{policy_function: '{POLICY}'}}"
                )


def read_slot_usage(scaling: Yaml) -> float | None:
    """Returns the `target_slot_usage` of an `autoscaling_config`, if it has one."""
    policy = scaling.get("policy", {})
    is_ours = policy.get("policy_function") == POLICY
    return Targets(**policy.get("policy_kwargs", {})).target_slot_usage if is_ours else None


class _StrictLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                raise yaml.MarkedYAMLError(
                    problem=f"the key {key.value!r} is set twice", problem_mark=key.start_mark
                )
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


def read_yaml(path: Path) -> Yaml:
    try:
        with path.open("rb") as file:
            document = yaml.load(file, _StrictLoader)
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except yaml.YAMLError as error:
        raise ConfigError(f"{path} is not valid UTF-8 YAML: {error}") from None
    if not isinstance(document, dict):
        raise ConfigError(f"{path} must be a Serve config, with `applications` at its top")
    return document


def find_application(document: Yaml) -> Yaml:
    _check_keys(document, ServeDeploySchema, "the top level")
    applications = document.get("applications")
    for application in applications if isinstance(applications, list) else []:
        _check_keys(application, ServeApplicationSchema, "applications")
        if isinstance(application, dict) and application.get("import_path") == IMPORT_PATH:
            return application
    raise ConfigError(f"`applications` must list one whose import_path is {IMPORT_PATH}")


def parse_config(document: Yaml) -> Config:
    application = find_application(document)
    settings = parse_settings(application.get("args") or {})
    if (policy := application.get("autoscaling_policy")) is not None:
        _check_application_policy(policy)
    try:
        config = Config(validate(ServeDeploySchema, document, ""), settings)
    except (ImportError, AttributeError) as error:
        # Serve imports each autoscaling policy as it validates the file.
        raise ConfigError(
            f"a policy_function cannot be imported: {error}. Beamsplit's is {POLICY}"
        ) from None
    _check_keys(document.get("http_options"), HTTPOptionsSchema, "http_options")
    names = ["ingress", "media", *(model.name for model in settings.models)]
    for block in application.get("deployments", []):
        _check_deployment(block, names)
    return config


def _check_deployment(block: Yaml, names: list[str]) -> None:
    name = block["name"]
    if name not in names:
        raise ConfigError(f"deployments: nothing is named {name!r}; {suggest(name, names)}")
    _check_keys(block, DeploymentSchema, f"deployments.{name}")
    where, scaling = f"deployments.{name}.autoscaling_config", block.get("autoscaling_config")
    _check_keys(scaling, AutoscalingConfig, where)
    if isinstance(scaling, dict) and "policy" in scaling:
        _check_policy(scaling["policy"], f"{where}.policy", POLICY, Targets)
        if scaling["policy"]["policy_function"] == SHARING_POLICY:
            raise ConfigError(
                f"{where}.policy: set this one as the application's autoscaling_policy"
            )
    validate(AutoscalingConfig, scaling or {}, where)


def _check_application_policy(block: Any) -> None:
    where = "autoscaling_policy"
    _check_policy(block, where, SHARING_POLICY, Timing)
    if block["policy_function"] == POLICY:
        raise ConfigError(f"{where}: {POLICY} is for one deployment; use {SHARING_POLICY} here")
    try:
        validate(AutoscalingPolicy, block, where)
    except (ImportError, AttributeError) as error:
        raise ConfigError(
            f"{where}.policy_function cannot be imported: {error}. Beamsplit's is {SHARING_POLICY}"
        ) from None


def _check_policy(block: object, where: str, ours: str, arguments: type[BaseModel]) -> None:
    """Checks an autoscaling policy's block.

    Serve would ignore a misspelt key, and meet a bad argument only in its controller."""
    _check_keys(block, AutoscalingPolicy, where)
    if not isinstance(block, dict) or "policy_function" not in block:
        raise ConfigError(f"{where} must be a mapping that has policy_function, such as {ours}")
    if block["policy_function"] == ours:
        given, where = block.get("policy_kwargs", {}), f"{where}.policy_kwargs"
        _check_keys(given, arguments, where)
        validate(arguments, given, where)


def _check_keys(block: object, schema: type[BaseModel], where: str) -> None:
    known = list(schema.model_fields)
    for key in block if isinstance(block, dict) else ():
        if key not in known:
            raise ConfigError(f"{where}: unknown key {key!r}; {suggest(str(key), known)}")
