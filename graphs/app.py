"""The graph: an ingress in front of the media tier and one deployment for each model."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ray import serve
from ray.serve import Application

from beamsplit import families
from beamsplit.checkpoint import Checkpoint
from beamsplit.settings import ModelSettings, Settings, parse_settings
from deployments.ingress import IngressReplica
from deployments.llava import LlavaModel
from deployments.media import MediaReplica
from deployments.model import ModelReplica
from deployments.pooling import PoolingReplica
from deployments.qwen2_vl import Qwen2VLModel
from deployments.ray_internals import with_version
from deployments.text import TextModel
from deployments.updates.versions import for_replica, versions

REPLICAS = {
    families.TEXT.name: TextModel,
    families.QWEN2_VL.name: Qwen2VLModel,
    families.LLAVA.name: LlavaModel,
    families.LLAVA_NEXT.name: LlavaModel,
    families.LLAVA_ONEVISION.name: LlavaModel,
}


def build(args: dict[str, Any] | Settings) -> Application:
    settings = parse_settings(args)
    version_of = versions(settings)

    def bind(replica: type, options: dict[str, Any], *arguments: object) -> Application:
        deployment = serve.deployment(replica, **options)
        return with_version(deployment, version_of[deployment.name]).bind(*arguments)

    with ThreadPoolExecutor() as pool:
        replicas = pool.map(replica_class, settings.models)
    models = {
        model.name: bind(replica, replica.options(settings, model), for_replica(model))
        for model, replica in zip(settings.models, replicas, strict=True)
    }
    media = bind(MediaReplica, MediaReplica.options(settings), settings)
    return bind(IngressReplica, IngressReplica.options(settings), settings, media, models)


def replica_class(model: ModelSettings) -> type[ModelReplica]:
    try:
        checkpoint = Checkpoint(model)
    except (OSError, ValueError):
        # The files may be on other nodes only. If they are nowhere, the replica will say so.
        return ModelReplica if model.task in (None, "generate") else PoolingReplica
    if checkpoint.task != "generate":
        return PoolingReplica
    return REPLICAS.get(checkpoint.family.name, ModelReplica)
