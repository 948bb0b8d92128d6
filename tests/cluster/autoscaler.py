"""Asks Ray's own autoscaler, offline, which nodes it would start."""

from collections import Counter

from ray._common.utils import resources_from_ray_options
from ray.autoscaler.v2.instance_manager.config import AutoscalingConfig
from ray.autoscaler.v2.scheduler import ResourceDemandScheduler, SchedulingRequest
from ray.autoscaler.v2.utils import ResourceRequestUtil
from ray.core.generated.autoscaler_pb2 import GangResourceRequest
from ray.core.generated.common_pb2 import LABEL_OPERATOR_IN, LABEL_OPERATOR_NOT_IN

from deployments.ingress import IngressReplica
from deployments.media import MediaReplica
from deployments.text import TextModel


def plan_nodes(cluster, settings, replicas):
    """The nodes of each type for that many replicas of each deployment, and how many get none."""
    kinds = AutoscalingConfig(cluster, skip_content_hash=True).get_node_type_configs()
    for kind in kinds.values():
        kind.min_worker_nodes = 0
    tiers = [IngressReplica.options(settings), MediaReplica.options(settings)]
    options = {
        o["name"]: o for o in tiers + [TextModel.options(settings, m) for m in settings.models]
    }
    single, gangs = [], []
    for name in Counter(replicas).elements():
        actor = options[name]["ray_actor_options"]
        selector = [
            (
                key,
                LABEL_OPERATOR_NOT_IN if rule[0] == "!" else LABEL_OPERATOR_IN,
                [rule.lstrip("!")],
            )
            for key, rule in actor.get("label_selector", {}).items()
        ]
        if bundles := options[name].get("placement_group_bundles"):
            apart = [
                (ResourceRequestUtil.PlacementConstraintType.ANTI_AFFINITY, f"g{len(gangs)}", "")
            ]
            requests = [ResourceRequestUtil.make(bundle, apart, [selector]) for bundle in bundles]
            gangs.append(GangResourceRequest(requests=requests))
        else:
            shape = {key: need for key, need in resources_from_ray_options(actor).items() if need}
            single.append(ResourceRequestUtil.make(shape, label_selectors=[selector]))
    reply = ResourceDemandScheduler().schedule(
        SchedulingRequest(
            True,
            kinds,
            cluster["max_workers"],
            resource_requests=ResourceRequestUtil.group_by_count(single),
            gang_resource_requests=gangs,
        )
    )
    nodes = Counter()
    for launch in reply.to_launch:
        nodes[launch.instance_type] += launch.count
    unplaced = [*reply.infeasible_resource_requests, *reply.infeasible_gang_resource_requests]
    return nodes, len(unplaced)
