"""Building blocks for services: pipelines, batches, groups of devices, and ASGI requests."""

from ._admission import Admission
from ._batcher import Batcher
from ._client import BodyTooLargeError, DisconnectedError, read_body, while_connected
from ._group import DeviceGroup
from ._pipeline import pipeline

__all__ = [
    "Admission",
    "Batcher",
    "BodyTooLargeError",
    "DeviceGroup",
    "DisconnectedError",
    "pipeline",
    "read_body",
    "while_connected",
]

for _name in __all__:  # Tracebacks and reprs then show the public names.
    globals()[_name].__module__ = __name__
