"""Starts the peers that are installed, and enters them in a run."""

from collections.abc import Callable, Mapping
from importlib.util import find_spec
from typing import Any

from .._discovery.info import DeviceInfo
from . import peers_cuda, peers_opencl
from .arena import Arena
from .peers import Peer, PeerRequester

MAIN = "cupy", "pyopencl"
"""The packages that run the whole jobs. Their libraries are `JobLibrary`s."""


def _libraries(info: DeviceInfo) -> Mapping[str, Callable[[DeviceInfo], Any]]:
    return peers_cuda.LIBRARIES if info.id.startswith("cuda") else peers_opencl.LIBRARIES


def packages(info: DeviceInfo) -> list[str]:
    """The peers that a device can have."""
    return list(_libraries(info))


async def enter(arena: Arena, package: str, notes: list[str]) -> None:
    """Add a library's forms to the contenders. One that is absent or unusable gets a note."""
    info = arena.device.info
    try:
        if find_spec(package) is None:
            raise ModuleNotFoundError(package)
        library = _libraries(info)[package](info)
        ways = [Peer(library, how, *way) for how, way in library.waits().items()]
    except Exception as error:
        absent = isinstance(error, ModuleNotFoundError)
        notes.append(
            f"{package} is not installed" if absent else f"{package} is unusable: {error!r}"
        )
        return
    for peer in ways:
        try:
            await peer.channel().empty()
        except Exception as error:
            notes.append(f"{peer.name} is unusable: {error!r}")
            continue
        arena.contenders.append(peer)
        if package in MAIN:
            arena.for_jobs.append(peer)
    if package in MAIN:
        arena.requesters += (
            PeerRequester(library, threaded=False),
            PeerRequester(library, threaded=True),
        )
