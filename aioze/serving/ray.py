"""aioze on a Ray cluster. It needs the extra `[ray]`, and asyncio."""

try:
    import ray  # noqa: F401
except ModuleNotFoundError as error:
    error.add_note("aioze.serving.ray needs the extra: pip install 'aioze[ray]'")
    raise

from ._ray_actors import Actors
from ._ray_worker import selector

__all__ = ["Actors", "selector"]

for _name in __all__:
    globals()[_name].__module__ = __name__
