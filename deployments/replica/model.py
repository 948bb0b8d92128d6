"""What every model's replica does: start one engine, report its load and watch its health."""

import asyncio
import logging
import os
import threading
import time
from typing import Any, ClassVar, NoReturn

from ray import serve

from beamsplit.engines.warmup import warm_grammars
from beamsplit.errors import ApiError, ReplicaLost, to_api_error
from beamsplit.runtime.loops import Loop, start_loop
from beamsplit.settings import AdapterSettings, ModelSettings, Settings
from deployments.cluster.records import LastLoss, Records
from deployments.cluster.versions import hash_interface
from deployments.internals.grpc import keep_grpc_flowing
from deployments.internals.links import offer_links
from deployments.internals.replicas import limit_this_replica
from deployments.replica import followers
from deployments.replica.adapters import keep_adapters
from deployments.replica.departure import Departure
from deployments.replica.guard import EngineGuard
from deployments.replica.load_average import LoadAverage
from deployments.replica.options import MODEL_ROUTER, build_worker_options
from deployments.replica.process import collect_garbage_seldom, set_up_process
from deployments.replica.startup import start_engine
from deployments.transport.poison.verdicts import Verdicts
from deployments.transport.slots import ENGINE_CHOOSES, choose_queue_length

logger = logging.getLogger(__name__)

SURGE_PERCENT = 25
# How long a replica that is exiting waits for the head node to record why.
LAST_WORDS_S = 2
# Beside a worker for each GPU, a sharded model has its replica and its scheduler.
CPUS_BESIDE_WORKERS = 2


class ModelReplica:
    capacity: ClassVar[int]
    """A replica's slots, unless `engine_args.max_num_seqs` or the engine says otherwise."""

    @classmethod
    def choose_capacity(cls, model: ModelSettings) -> int:
        if stated := model.engine_args.get("max_num_seqs"):
            return int(stated * model.engine_args.get("data_parallel_size", 1))
        return ENGINE_CHOOSES if model.spec.picks_capacity else cls.get_default_capacity(model)

    @classmethod
    def get_default_capacity(cls, model: ModelSettings) -> int:
        return cls.capacity

    @classmethod
    def options(cls, settings: Settings, model: ModelSettings) -> dict[str, Any]:
        capacity = cls.choose_capacity(model)
        options = build_worker_options(
            settings, model.resources, capacity, choose_queue_length(capacity), MODEL_ROUTER
        )
        # This is where the replicas and ingresses of an earlier config learn of the new one.
        options["request_router_config"]["request_router_kwargs"] = {
            "interface": hash_interface(model)
        }
        # Ray cannot tell whether there is memory for a second copy of a model that has no GPU.
        options["max_surge_percent"] = SURGE_PERCENT if model.gpus else 0
        options["ray_actor_options"] |= _build_gpu_options(model)
        if (nodes := model.resources.nodes) > 1:
            options |= followers.build_group_options(options["ray_actor_options"], nodes)
            # Serve shows the router's arguments in its status, but not the group.
            options["request_router_config"]["request_router_kwargs"]["nodes"] = nodes
        adapters = [adapter.model_dump() for adapter in model.adapters]
        return options | {"name": model.name, "user_config": {"adapters": adapters}}

    async def __init__(self, model: ModelSettings) -> None:  # type: ignore[misc]
        set_up_process()
        keep_grpc_flowing()
        capacity = self.choose_capacity(model)
        self._engine = await asyncio.to_thread(start_engine, model, capacity)
        await warm_grammars(self._engine, model)
        self._slots: int = getattr(self._engine, "capacity", capacity)
        limit_this_replica(self._slots)
        self._guard = EngineGuard(self._engine, model, _record_trial, _exit)
        self._load = LoadAverage(self._engine)
        self._interface = hash_interface(model)
        self._departure = Departure(self._interface)
        self._settings = model
        self._keeping_adapters: Loop | None = None
        collect_garbage_seldom()

    async def reconfigure(self, config: dict[str, Any]) -> None:
        """Starts to load the adapters. It does not wait, since Serve holds calls meanwhile."""
        if self._keeping_adapters:
            self._keeping_adapters.stop()
        if hasattr(self._engine, "adapters"):
            wanted = list(map(AdapterSettings.model_validate, config.get("adapters", ())))
            self._keeping_adapters = start_loop(keep_adapters, self._engine, self._settings, wanted)

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return self._load.take() | {"slots": self._slots}

    async def record_routing_stats(self) -> dict[str, Any]:
        return {"is_leaving": self._departure.is_leaving}

    async def record_replica_metadata(self) -> dict[str, Any]:
        return {"interface": self._interface, "slots": self._slots, "link": await offer_links()}

    async def check_health(self) -> None:
        try:
            await self._engine.check_health()
        except ReplicaLost as loss:
            _exit(str(loss))

    def __del__(self) -> None:
        """Shuts the engine down. Serve calls this after the drain, and then kills the process."""
        followers.stopping.set()
        if shutdown := getattr(vars(self).get("_engine"), "shutdown", None):
            shutdown()


def _build_gpu_options(model: ModelSettings) -> dict[str, Any]:
    """Returns what the replica needs on each of its nodes."""
    nodes = model.resources.nodes
    actor: dict[str, Any] = {"num_gpus": model.gpus / nodes}
    if accelerator := model.resources.accelerator_type:
        actor["accelerator_type"] = accelerator
    if model.gpus and model.spec.sets_threads:
        # Otherwise Ray sets OMP_NUM_THREADS, which the engine takes for the operator's wish.
        actor["runtime_env"] = {"env_vars": {"RAY_NUM_THREADS_ENV_VARS": ""}}
    if model.gpus and model.shards > 1 and "cpus" not in model.resources.model_fields_set:
        actor["num_cpus"] = model.shards // nodes + CPUS_BESIDE_WORKERS
    return actor


def report_or_exit(error: Exception, request_id: str) -> ApiError:
    """Returns the error for the ingress, or exits if the engine has died.

    Do not raise it: Serve logs exceptions, which may quote user text."""
    if isinstance(error, ReplicaLost):
        _exit(str(error))
    return to_api_error(error, request_id)


async def _record_trial(suspect: str) -> None:
    context = serve.get_replica_context()
    write = Verdicts(context.app_name).write_trial
    await asyncio.to_thread(write, context.replica_id.unique_id, suspect)


def _exit(cause: str) -> NoReturn:
    """Exits at once, since Serve sends an unhealthy replica requests for three more checks."""
    logger.critical("%s This replica is exiting so that Serve replaces it.", cause)
    # In a thread, so that a head node that is away cannot keep the replica alive.
    (reporting := threading.Thread(target=_record_loss, args=[cause], daemon=True)).start()
    reporting.join(LAST_WORDS_S)
    logging.shutdown()
    os._exit(1)


def _record_loss(cause: str) -> None:
    context, now = serve.get_replica_context(), time.strftime("%F %T UTC", time.gmtime())
    story = f"Replica {context.replica_id.unique_id} exited at {now}. {cause}"
    Records(context.app_name, LastLoss).write(context.deployment, LastLoss(story=story))
