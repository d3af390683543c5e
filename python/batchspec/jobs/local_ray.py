"""A Ray cluster for one machine, which listens on loopback and contacts nothing."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

from .errors import JobError

# Despite its name this applies on Linux too. Without it Ray finds the node's address by opening a socket
# towards a public DNS server, and then listens on every interface. Ray reads it when it is imported.
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}


@contextmanager
def local_cluster(min_cpus: int = 1) -> Iterator[None]:
    """Starts the cluster, and shuts it down afterwards."""
    cpus = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    with mock.patch.dict(os.environ, LOOPBACK_ONLY, RAY_USAGE_STATS_ENABLED="0", RAY_DATA_USAGE_DISABLED="1"):
        import ray
        from ray._private.ray_constants import ENABLE_RAY_CLUSTER

        if ENABLE_RAY_CLUSTER:
            raise JobError(
                f"to keep Ray on loopback, set {min(LOOPBACK_ONLY)}=0 before your program imports it"
            )
        try:
            # Even without the dashboard and usage statistics, Ray starts this server, whose only work is then
            # to ask three clouds' metadata services where it runs. No setting turns that off.
            with mock.patch("ray._private.node.Node.start_api_server"):
                ray.init(
                    address="local",
                    num_cpus=max(min_cpus, cpus),
                    resources={"TPU": 0},  # if Ray finds a TPU, it asks Google's metadata service about it
                    include_dashboard=False,
                    logging_level="error",
                )
            yield
        finally:
            ray.shutdown()
