"""Changes how Serve builds the graph: each deployment's version, and their order."""

import functools
import importlib
import secrets
from typing import Any

from ray.serve import Deployment
from ray.serve._private.config import DeploymentConfig


class _OwnVersion(DeploymentConfig):
    def __setattr__(self, name: str, value: Any) -> None:
        if name != "version":
            super().__setattr__(name, value)


def set_version(deployment: Deployment, version: str) -> Deployment:
    """Gives a deployment its own version. Serve would give them all one hash of all the `args`."""
    fields = vars(deployment._deployment_config) | {"version": version}
    # After a build, Serve forgets how to scale each deployment until it sees its config change.
    # This changes the config, in a field that restarts nothing.
    names = {*fields.pop("user_configured_option_names"), f"build {secrets.token_hex(8)}"}
    deployment._deployment_config = _OwnVersion(**fields, user_configured_option_names=names)
    return deployment


@functools.cache
def place_ingress_first() -> None:
    """Has the graphs that this process builds list each caller before the deployments it calls.

    Serve asks Ray for replicas in that order, and has no priorities. Left alone, it lists the
    ingress last, so that where CPUs are short no `/status` would be there to say so."""
    module: Any = importlib.import_module("ray.serve._private.build_app")
    build = module._build_app_recursive

    def caller_first(*arguments: Any, **keywords: Any) -> list[Deployment]:
        deployments: list[Deployment] = build(*arguments, **keywords)
        return deployments[-1:] + deployments[:-1]

    module._build_app_recursive = caller_first
