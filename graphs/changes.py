"""What deploying one config over another would restart, for `beamsplit check --against`."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from beamsplit.errors import ConfigError
from deployments.cluster.versions import hash_code, split_settings
from deployments.internals.controller import read_remote_details
from graphs.config import IMPORT_PATH, Config, parse_config, read_yaml
from graphs.plan import align_columns, build_serve_options

# The keys under `deployments` that Serve cannot apply to a running replica.
RESTARTING_OPTIONS = ("ray_actor_options", "max_replicas_per_node", "placement_group", "gang_")
# Serve reads these when it starts.
FIXED_AT_START = {"proxy_location", "http_options", "grpc_options", "controller_options"}
MOST_REASONS = 4


class Change(NamedTuple):
    deployment: str
    effect: str
    reasons: list[str]
    """The keys that differ. Their values may be secret."""


def compare(against: str, new: Config) -> tuple[str, list[str]]:
    """Returns a table and some warnings. `against` is a config file, or a Ray dashboard's
    address."""
    if against.startswith(("http://", "https://")):
        old, warnings = _fetch_deployed(against, new.application.name)
    else:
        old = _parse(read_yaml(Path(against)), against)
        before, after = (each.schema.model_dump(include=FIXED_AT_START) for each in (old, new))
        warnings = [
            f"{key} has changed, but Serve reads it only when it starts"
            for key in before
            if before[key] != after[key]
        ]
    rows = [["deployment", "would", "because of"]]
    for name, effect, reasons in list_changes(old, new):
        more = len(reasons) - MOST_REASONS
        why = ", ".join(reasons[:MOST_REASONS]) + (f" and {more} more" if more > 0 else "")
        rows.append([name, effect, why])
    return align_columns(rows), warnings


def list_changes(old: Config | None, new: Config) -> Iterator[Change]:
    before, after = split_settings(old.settings) if old else {}, split_settings(new.settings)
    options = build_serve_options(new)
    for name in after:
        if not old or name not in before:
            yield Change(name, "be added", [])
            continue
        overridden = list(
            _list_differences(old.overrides.get(name, {}), new.overrides.get(name, {}))
        )
        reasons = [
            *_list_differences(before[name], after[name]),
            *_list_differences(_find_shared(old), _find_shared(new)),
            *(key for key in overridden if key.startswith(RESTARTING_OPTIONS)),
        ]
        if reasons:
            order = "new" if options[name].get("max_surge_percent") else "old"
            yield Change(name, f"restart, {order} replicas first", reasons)
        elif applied := [
            key for key in (*overridden, *_compare_adapters(old, new, name)) if key != "name"
        ]:
            yield Change(name, "change in place", applied)
        else:
            yield Change(name, "keep running", [])
    yield from (Change(name, "drain and be removed", []) for name in before if name not in after)


def _compare_adapters(old: Config, new: Config, name: str) -> list[str]:
    before, after = ([m.adapters for m in c.settings.models if m.name == name] for c in (old, new))
    return ["adapters"] if before != after else []


def _find_shared(config: Config) -> dict[str, Any]:
    application = config.application
    return {"application": {"name": application.name}, "runtime_env": application.runtime_env}


def _list_differences(old: Any, new: Any, path: str = "") -> Iterator[str]:
    if path == "models":
        old, new = ({model["name"]: model for model in models} for models in (old, new))
        if old == new and list(old) != list(new):
            yield "the order of models"
        yield from (f"models.{name}" for name in old | new if old.get(name) != new.get(name))
    elif isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _list_differences(old.get(key), new.get(key), f"{path}.{key}".lstrip("."))
    elif old != new:
        yield path


def _fetch_deployed(address: str, name: str) -> tuple[Config | None, list[str]]:
    try:
        applications = read_remote_details(address)["applications"]
    except (OSError, RuntimeError, ValueError, KeyError) as error:
        raise ConfigError(
            f"cannot read Serve's config from {address}: {str(error).strip()[:300]}\n"
            "Give the address of Ray's dashboard, such as http://localhost:8265, and set "
            "RAY_AUTH_TOKEN if the cluster has one"
        ) from None
    if name not in applications:
        return None, [f"the cluster has no application named {name!r}"]
    application, warnings = applications[name], []
    if (block := application.get("deployed_app_config") or {}).get("import_path") != IMPORT_PATH:
        raise ConfigError(f"the application {name!r} was not deployed from a Beamsplit config")
    if application["status"] in ("DEPLOYING", "DEPLOY_FAILED"):
        warnings.append(
            f"the cluster's last config is {application['status']}, so some replicas may be older "
            "than the config that this compares with"
        )
    if media := application["deployments"].get("media"):
        code = (media["deployment_config"].get("user_config") or {}).get("code")
        if code != hash_code():
            warnings.append(
                "the cluster was deployed with other Beamsplit code than this machine has. If its "
                "nodes have new code, the next change under args restarts every deployment"
            )
    return _parse({"applications": [block]}, f"the config at {address}"), warnings


def _parse(document: dict[str, Any], origin: str) -> Config:
    try:
        return parse_config(document)
    except ConfigError as error:
        raise ConfigError(f"in {origin}: {error}") from None
