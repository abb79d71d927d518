"""A second Ray node on loopback, where `ray start --address` cannot join. Arguments: head, directory, GPU count."""

import signal
import sys

from ray._private.node import Node
from ray._private.parameter import RayParams

if __name__ == "__main__":
    head_address, directory, gpu_count = sys.argv[1:]
    ports = dict.fromkeys(("node_manager_port", "min_worker_port", "max_worker_port", "dashboard_agent_listen_port"), 0)
    resources = {"num_cpus": 1, "num_gpus": int(gpu_count), "object_store_memory": 2**28}
    Node(RayParams(gcs_address=head_address, temp_dir=directory, **resources, **ports))
    signal.pause()
