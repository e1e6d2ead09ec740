"""A Ray cluster on this machine that reaches nothing outside it, for tests and benchmarks.

It runs under `unshare`, so a user who is not root needs the right to make user namespaces.
"""

import fcntl
import os
import socket
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

UNSHARE = ["unshare", "--net", "--pid", "--fork", "--mount-proc", "--kill-child"]
"""The prefix of a command that is to have only loopback. All of that command's processes end when
it or `unshare` does."""
if os.geteuid():
    UNSHARE.append("--map-root-user")

_SIOCSIFFLAGS, _IFF_UP = 0x8914, 1
_SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "",  # Ray otherwise reports that its statistics are off.
    # On any system, Ray then takes loopback for its address, and asks for no route to a public one.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "GRPC_DNS_RESOLVER": "native",
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
}


def is_isolated() -> bool:
    """Whether this process was started under `UNSHARE`."""
    return os.getpid() == 1 and [name for _, name in socket.if_nameindex()] == ["lo"]


def add_node(cluster: Any, **options: Any) -> Any:
    # A node that found a TPU would ask the cloud's metadata server about it.
    resources = {"TPU": 0, **options.pop("resources", {})}
    return cluster.add_node(resources=resources, include_log_monitor=False, **options)


@contextmanager
def running(**head: Any) -> Iterator[Any]:
    """Give a `ray.cluster_utils.Cluster` with its head node. Import Ray only inside the block."""
    if not is_isolated():
        raise RuntimeError(f"run this under `{' '.join(UNSHARE)}`")
    with socket.socket() as any_socket:
        # Loopback is down in a new network namespace.
        fcntl.ioctl(any_socket, _SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", _IFF_UP))
    # The folder is in /tmp, because the paths of Ray's sockets are limited to 107 bytes.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        # Without this file Ray asks three clouds' metadata servers, even with statistics off.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        os.environ.update(_SETTINGS, HOME=home, RAY_TMPDIR=home)
        # Ray must join no other cluster, nor compare the made-up GPUs with a mask of real ones.
        for name in "RAY_ADDRESS", "CUDA_VISIBLE_DEVICES", "ZE_AFFINITY_MASK":
            os.environ.pop(name, None)
        import ray
        from ray.cluster_utils import Cluster

        cluster = Cluster()
        try:
            add_node(cluster, include_dashboard=False, no_monitor=True, **head)
            ray.init(cluster.address, log_to_driver=False)
            yield cluster
        finally:
            ray.shutdown()
            cluster.shutdown()
