"""Every workload by its name, in the order that a run takes them."""

from benchmarks.gpu import agents, batches, flex, media, streams

# These must come before any live request. `flex.warm` says why.
WITH_NO_LIVE_LOAD = ("flex", "batch-unrelated", "batch")

_all = (
    *streams.WORKLOADS,
    *flex.WORKLOADS,
    *batches.WORKLOADS,
    *media.WORKLOADS,
    *agents.WORKLOADS,
    *streams.OTHER_WORKLOADS,
)
WORKLOADS = {w.name: w for w in sorted(_all, key=lambda w: w.name not in WITH_NO_LIVE_LOAD)}
