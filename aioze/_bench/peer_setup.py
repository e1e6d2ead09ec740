"""Starts the peers that are installed, and adds them to the contenders."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

from .._discovery.info import DeviceInfo
from . import peers_cuda, peers_opencl
from .arena import Arena
from .peers import PeerContender, PeerRequester

JOB_PACKAGES = "cupy", "pyopencl"
"""The packages that take part in the whole jobs. Their classes implement `JobLibrary`."""


def _libraries(info: DeviceInfo) -> Mapping[str, Callable[[DeviceInfo], Any]]:
    return peers_cuda.LIBRARIES if info.id.startswith("cuda") else peers_opencl.LIBRARIES


def packages(info: DeviceInfo) -> list[str]:
    """Return the names of the packages that could be peers on this device."""
    return list(_libraries(info))


async def add_peers(arena: Arena, package: str, notes: list[str]) -> None:
    """Add a contender for each of a package's ways to wait, or a note on why it cannot run."""
    info = arena.device.info
    try:
        if find_spec(package) is None:
            raise ModuleNotFoundError(package)
        library = _libraries(info)[package](info)
        peers = [
            PeerContender(library, way, role, wait) for way, (role, wait) in library.waits().items()
        ]
    except ModuleNotFoundError:
        notes.append(f"{package} is not installed")
        return
    except Exception as error:
        notes.append(f"{package} is unusable: {error!r}")
        return
    for peer in peers:
        try:
            await peer.client().empty()
        except Exception as error:
            notes.append(f"{peer.name} is unusable: {error!r}")
            continue
        arena.contenders.append(peer)
        if package in JOB_PACKAGES:
            arena.job_contenders.append(peer)
    if package in JOB_PACKAGES:
        arena.requesters += (
            PeerRequester(library, threaded=False),
            PeerRequester(library, threaded=True),
        )
