"""The CPU deployment that speaks HTTP."""

import asyncio
import logging
from functools import partial
from typing import Any

from fastapi import FastAPI
from ray import serve
from ray.util.metrics import Counter, Histogram

from beamsplit.errors import Unavailable
from beamsplit.metrics import Metrics
from beamsplit.runtime.cutoff import Cutoff
from beamsplit.runtime.loops import start_loop
from beamsplit.settings import Settings
from deployments.cluster.listening import ReadyLine, require_tls_honoured
from deployments.cluster.revisions import pin_revisions
from deployments.cluster.serve_mode import find_serve_mode, log_serve_mode
from deployments.cluster.snapshot import Snapshot
from deployments.cluster.states import Liveness
from deployments.cluster.store import ActorVersion1, SharedActors
from deployments.cluster.view import ClusterView, list_gpu_holders
from deployments.internals.access_log import drop_access_log
from deployments.internals.controller import read_http_options
from deployments.internals.grpc import keep_grpc_flowing
from deployments.internals.uvicorn import offer_chunk_writers
from deployments.replica.notice import call_at_last_moment
from deployments.replica.options import build_common_options
from deployments.replica.process import collect_garbage_seldom, reuse_large_buffers, set_up_process
from deployments.replica.retrying import forget_failed_starts, retry_if_start_fails
from deployments.transport.handles import Handle, RemoteBackend
from deployments.transport.liveness import is_silent
from deployments.transport.matching import count_callable_replicas
from deployments.transport.queues import read_queue

# Far above its target, so that /health gets through while the models' queues shed the excess.
CAPACITY = 4096
TARGET_STREAMS = 128
# Behind Serve's own proxy, a health check queues with the requests. To replace an ingress for being
# behind would end every stream that it has admitted.
HEALTH_CHECK_TIMEOUT_S = 120
# An ingress cannot hand a connection over, and holds no GPU. So one that is being replaced stays
# this much longer than a model's replica, whose replies go on through it from the next replica.
EXTRA_DRAIN_S = 3600
STOPPING = Unavailable("The server is stopping; send the request again.", code="server_stopping")
# For the streams that were ended to write their error events.
LAST_WRITE_S = 2


@serve.ingress()
class IngressReplica:
    @staticmethod
    def options(settings: Settings) -> dict[str, Any]:
        return build_common_options(settings, settings.ingress.resources, CAPACITY) | {
            "name": "ingress",
            "autoscaling_config": {"target_ongoing_requests": TARGET_STREAMS},
            "max_queued_requests": CAPACITY,
            "backpressure_config": {"status_code": 429, "retry_after_s": 1},
            # On an update the new replica starts first, so that the port is never unanswered.
            "max_surge_percent": 100,
            "health_check_timeout_s": HEALTH_CHECK_TIMEOUT_S,
            "graceful_shutdown_timeout_s": settings.longest_stream_s + EXTRA_DRAIN_S,
        }

    def __init__(self, settings: Settings, media: Handle, models: dict[str, Handle]) -> None:
        set_up_process()
        drop_access_log()
        reuse_large_buffers()
        offer_chunk_writers()
        self._settings = settings
        self._metrics = Metrics(Counter, Histogram)
        context = serve.get_replica_context()
        liveness = Liveness(is_silent, count_callable_replicas)
        self._cluster = ClusterView(
            context.app_name, context.replica_id.unique_id, settings, liveness
        )
        self._backend = RemoteBackend(settings, media, models, self._metrics, self._cluster)
        self._queue_of = partial(read_queue, models)

    async def __serve_build_asgi_app__(self) -> FastAPI:
        # Imported here, so that building the graph loads no tokenizer library.
        from beamsplit.admission.teams.access import NO_KEYS, decide_access
        from beamsplit.api.app import create_app
        from beamsplit.pipeline.gateway import Gateway
        from beamsplit.store.store import StoreIdentity

        await asyncio.to_thread(retry_if_start_fails)
        keep_grpc_flowing()
        http = await asyncio.to_thread(read_http_options)
        require_tls_honoured(http)
        host = http.host or ""
        note = NO_KEYS if decide_access(self._settings.ingress, host) == "nobody" else ""
        if note:
            logging.getLogger(__name__).error(note)
        log_serve_mode()
        application = self._cluster.application
        shared = SharedActors(application, self._cluster.replica_id)
        gateway = Gateway(
            self._settings,
            self._backend,
            self._metrics,
            find_serve_mode(),
            shared,
            self._queue_of,
            pin_revisions,
            StoreIdentity(application, http.port, ActorVersion1(application)),
        )
        ready_line = ReadyLine(http, self._cluster.replica_id, gateway.states, note)

        async def on_snapshot(snapshot: Snapshot) -> None:
            gateway.catalogue.learn_contexts(self._cluster.states)
            gateway.meter.see_replicas(list_gpu_holders(snapshot))
            gateway.store.sweep_if_due()
            # An ingress that is starting or leaving may have a config that no model's replica has.
            if self._cluster.replica_id in snapshot.leaving:
                await self._jobs.hand_back()
            elif any(r.is_serving and r.id == self._cluster.replica_id for r in snapshot.replicas):
                await self._jobs.take_over()
            await ready_line.print_when_ready(snapshot)
            await shared.stop_other_versions(snapshot)

        app = create_app(gateway, host=host)
        self._meter = gateway.meter
        self._requests: Cutoff = app.state.requests
        self._jobs = app.state.jobs
        call_at_last_moment(partial(self._requests.cut, STOPPING))
        await gateway.warm()
        start_loop(gateway.teams.follow)
        start_loop(self._cluster.follow, on_snapshot)
        await asyncio.to_thread(forget_failed_starts)
        await self._cluster.take_over()
        collect_garbage_seldom()
        return app

    async def stop_serving(self, wait_s: float) -> None:
        """Refuses new requests, and ends with an error any that are still open after `wait_s`."""
        self._requests.refuse(STOPPING)
        await self._requests.wait_until_idle(wait_s)
        self._requests.cut(STOPPING)
        await asyncio.gather(self._jobs.hand_back(), self._requests.wait_until_idle(LAST_WRITE_S))
        await self._meter.close()

    async def __del__(self) -> None:
        """Serve calls this once a replica has drained, as at an update or a scale-down."""
        if meter := getattr(self, "_meter", None):
            await meter.close()
