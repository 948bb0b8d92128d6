"""The graph: an ingress in front of the media tier and one deployment for each model."""

from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray import serve
from ray.serve import Application

from beamsplit import families
from beamsplit.checkpoint import Checkpoint
from beamsplit.errors import ConfigError
from beamsplit.pipeline.resolution.embeddings import find_mixed_vectors
from beamsplit.settings import ModelSettings, Settings, parse_settings
from deployments.cluster.versions import hash_versions, strip_ingress_settings
from deployments.ingress import IngressReplica
from deployments.internals.building import place_ingress_first, set_version
from deployments.media import MediaReplica
from deployments.pooling import PoolingReplica
from deployments.replica.model import ModelReplica
from deployments.text import TextModel
from deployments.vision import LlavaModel, Qwen2VLModel, VisionModel

REPLICAS = {
    families.TEXT.name: TextModel,
    families.QWEN2_VL.name: Qwen2VLModel,
    families.LLAVA.name: LlavaModel,
    families.LLAVA_NEXT.name: LlavaModel,
    families.LLAVA_ONEVISION.name: LlavaModel,
}


class AnyModel(VisionModel, PoolingReplica):
    """For a model whose task is unknown here, because only other nodes can read its files."""


def build(args: dict[str, Any] | Settings) -> Application:
    settings = parse_settings(args)
    version_of = hash_versions(settings)
    checkpoints = read_checkpoints(settings)
    if mistakes := list(find_mixed_routes(settings, checkpoints)):
        raise ConfigError("; ".join(mistakes))
    place_ingress_first()

    def bind(replica: type, options: dict[str, Any], *arguments: object) -> Application:
        deployment = serve.deployment(replica, **options)
        return set_version(deployment, version_of[deployment.name]).bind(*arguments)

    replicas = [choose_replica_class(model, checkpoints[model.name]) for model in settings.models]
    models = {
        model.name: bind(replica, replica.options(settings, model), strip_ingress_settings(model))
        for model, replica in zip(settings.models, replicas, strict=True)
    }
    media = bind(MediaReplica, MediaReplica.options(settings), settings)
    return bind(IngressReplica, IngressReplica.options(settings), settings, media, models)


def read_checkpoints(settings: Settings) -> dict[str, Checkpoint | None]:
    """Reads each model's checkpoint.

    None stands for files that may be on other nodes only. If they are nowhere, or cannot be served,
    the model's replica will say so."""

    def read(model: ModelSettings) -> tuple[str, Checkpoint | None]:
        try:
            return model.name, Checkpoint(model)
        except (OSError, ValueError):
            return model.name, None

    with ThreadPoolExecutor() as pool:
        return dict(pool.map(read, settings.models))


def find_mixed_routes(
    settings: Settings, checkpoints: Mapping[str, Checkpoint | None]
) -> Iterator[str]:
    tasks = {model.name: (checkpoints[model.name] or model).task for model in settings.models}
    return filter(None, (find_mixed_vectors(route, settings, tasks) for route in settings.routes))


def choose_replica_class(model: ModelSettings, checkpoint: Checkpoint | None) -> type[ModelReplica]:
    if checkpoint is None:
        return {None: AnyModel, "generate": VisionModel}.get(model.task, PoolingReplica)
    if checkpoint.task != "generate":
        return PoolingReplica
    return REPLICAS.get(checkpoint.family.name, VisionModel)
