"""Asks Serve's controller for what its public API does not give."""

from typing import Any

from ray.serve.config import HTTPOptions
from ray.serve.context import _get_global_client
from ray.serve.schema import ServeDeploySchema


def deploy_config(config: ServeDeploySchema) -> None:
    """Deploys a config file. Serve's public way needs the dashboard, which is off."""
    _get_client().deploy_apps(config)


def read_application_details(application: str) -> dict[str, Any]:
    """Returns what `serve.status()` omits: the replicas' ids, nodes and resources.

    It is an `ApplicationDetails`, left as a dict. Validating one changes cloudpickle's global
    registry, which from a thread in the controller can fail a `serve deploy`."""
    return dict(_get_client().get_serve_details()["applications"][application])


def read_http_options() -> HTTPOptions:
    """Returns the options that Serve started with. It ignores those of any later config."""
    options: HTTPOptions = _get_client().http_config
    return options


def get_controller_id() -> str:
    """Returns an id that outlasts a restart of Serve's controller, but not `serve shutdown`."""
    return str(_get_client()._controller._actor_id.hex())


def read_remote_details(dashboard: str) -> dict[str, Any]:
    """Asks a cluster's dashboard, and finds Ray's token, as `serve status` does."""
    from ray.dashboard.modules.serve.sdk import ServeSubmissionClient

    return ServeSubmissionClient(dashboard).get_serve_details()


def _get_client() -> Any:
    return _get_global_client()
