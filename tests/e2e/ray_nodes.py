"""The program that holds a test cluster. Only `ray_cluster.py` runs it, in its namespaces.

It answers each line of input with a line of JSON, and ends the cluster when the input closes.
"""

import json
import os
import socket
import sys

# Ray takes 16 seconds by default to give a node up.
QUICK_TO_NOTICE = {
    "health_check_initial_delay_ms": 0,
    "health_check_period_ms": 300,
    "health_check_failure_threshold": 5,
}
NODE = {"num_cpus": 1, "num_gpus": 1, "include_log_monitor": False}


def main():
    if [name for _, name in socket.if_nameindex()] != ["lo"]:
        sys.exit("Ray contacts outside addresses, so it may start only where there are none")
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    from ray.cluster_utils import Cluster

    cluster = Cluster()
    head = cluster.add_node(**NODE, include_dashboard=False, _system_config=QUICK_TO_NOTICE)
    second = None
    for order in map(str.strip, sys.stdin):
        if order == "whole" and not second:
            second = cluster.add_node(**NODE)
        if order == "lose":
            second = cluster.remove_node(second, allow_graceful=False)
        raylets = {
            node.node_id[:8]: node.all_processes["raylet"][0].process.pid
            for node in filter(None, (head, second))
        }
        print(json.dumps({"address": cluster.address, "raylets": raylets}), file=answers)
    cluster.shutdown()


if __name__ == "__main__":
    main()
