"""Every workload by its name, in the order that a whole run takes them."""

from benchmarks.gpu import agents, batches, flex, media, streams

WORKLOADS = {
    workload.name: workload
    for module in (streams, flex, batches, agents, media)
    for workload in module.WORKLOADS
}
