"""The CPU deployment that speaks HTTP."""

import asyncio
import gc
import logging
from functools import partial
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.util.metrics import Counter, Histogram

from beamsplit.metrics import Metrics
from beamsplit.settings import Settings
from deployments.logs import log_through_serve
from deployments.monitoring.serve_mode import log_serve_mode, serve_mode
from deployments.options import common_options
from deployments.process import collect_garbage_seldom, reuse_large_buffers
from deployments.store import SharedActor
from deployments.transport.grpc_internals import keep_grpc_flowing
from deployments.transport.handles import Handle, RemoteBackend
from deployments.transport.queues import queue_of
from deployments.uvicorn_internals import ignore_upgrade_offers

# Far above its target, so that /health gets through while the models' queues shed the excess.
CAPACITY = 4096
TARGET_STREAMS = 128
# Behind Serve's own proxy, a health check queues with the requests. To replace an ingress for being
# behind would end every stream that it has admitted.
HEALTH_CHECK_TIMEOUT_S = 120


@serve.ingress()
class IngressReplica:
    @staticmethod
    def options(settings: Settings) -> dict[str, Any]:
        return common_options(settings, settings.ingress.resources, CAPACITY) | {
            "name": "ingress",
            "autoscaling_config": {"target_ongoing_requests": TARGET_STREAMS},
            "max_queued_requests": CAPACITY,
            "backpressure_config": {"status_code": 429, "retry_after_s": 1},
            # On an update the new replica starts first, so that the port is never unanswered.
            "max_surge_percent": 100,
            "health_check_timeout_s": HEALTH_CHECK_TIMEOUT_S,
        }

    def __init__(self, settings: Settings, media: Handle, models: dict[str, Handle]) -> None:
        log_through_serve()
        reuse_large_buffers()
        ignore_upgrade_offers()
        self._settings = settings
        self._metrics = Metrics(Counter, Histogram)
        self._backend = RemoteBackend(settings, media, models, self._metrics)
        self._queue_of = partial(queue_of, models)

    async def __serve_build_asgi_app__(self) -> FastAPI:
        # Imported here, so that building the graph loads no tokenizer library.
        from beamsplit.api.app import create_app
        from beamsplit.api.http.keys import DEFAULT_VARIABLE, is_open
        from beamsplit.pipeline.gateway import Gateway

        keep_grpc_flowing()
        if is_open(self._settings.ingress):
            logging.getLogger(__name__).warning(
                "Anyone who can reach the HTTP port can use this server; set %s.", DEFAULT_VARIABLE
            )
        log_serve_mode()
        shared = SharedActor(serve.get_replica_context().app_name)
        gateway = Gateway(
            self._settings, self._backend, self._metrics, serve_mode(), shared, self._queue_of
        )
        self._watch = asyncio.gather(
            self._backend.status.watch(), gateway.follow_contexts(), gateway.teams.follow()
        )
        app = create_app(gateway)
        await gateway.warm()
        await self._backend.status.take_over()
        collect_garbage_seldom()
        # A large body sets off a full collection, which would go through every library's objects.
        gc.collect()
        gc.freeze()
        return app
