"""The entry point that RAY_SERVE_HTTP_PROXY_CALLBACK_IMPORT_PATH names."""

from deployments.internals.uvicorn import ignore_upgrade_offers

__all__ = ["ignore_upgrade_offers"]
