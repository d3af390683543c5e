"""A Ray cluster for one machine, which listens on loopback and contacts nothing."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

_ENVIRONMENT = {
    # Despite its name this applies on Linux too. Without it Ray finds the node's address by opening a socket
    # towards a public DNS server, and then listens on every interface.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_DATA_USAGE_DISABLED": "1",
}


@contextmanager
def local_cluster(min_cpus: int = 1) -> Iterator[None]:
    with mock.patch.dict(os.environ, _ENVIRONMENT):
        import ray

        with (
            # Ray read the variable when it was imported, which may have been earlier.
            mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
            # Even without the dashboard and usage statistics, Ray starts this server, whose only work is then
            # to ask three clouds' metadata services where it runs. No option turns that off.
            mock.patch("ray._private.node.Node.start_api_server"),
        ):
            try:
                ray.init(
                    address="local",
                    num_cpus=max(min_cpus, _num_cpus()),
                    # If Ray finds a TPU, it asks Google's metadata service about it.
                    resources={"TPU": 0},
                    include_dashboard=False,
                    logging_level="error",
                )
                yield
            finally:
                ray.shutdown()


def _num_cpus() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
