"""Building blocks for services: a pipeline, a batcher and a group of devices."""

from ._batcher import Batcher
from ._group import DeviceGroup
from ._pipeline import pipeline

__all__ = ["Batcher", "DeviceGroup", "pipeline"]

for _name in __all__:  # Tracebacks and reprs then show the public names.
    globals()[_name].__module__ = __name__
