"""Runs Ray's test cluster in a process of its own, since Ray reads its flags as it is imported.

Each line of input describes a node. The answer, on the given descriptor, is its process ids.
"""

import json
import os
import sys

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    cluster = Cluster()
    with os.fdopen(int(sys.argv[1]), "w") as answers:
        for line in sys.stdin:
            variables, arguments = json.loads(line)
            os.environ |= variables
            services = cluster.add_node(**arguments).all_processes
            # The reaper would take the whole cluster down with this node.
            pids = [
                info.process.pid for name in services.keys() - {"reaper"} for info in services[name]
            ]
            print(json.dumps(pids), file=answers, flush=True)
