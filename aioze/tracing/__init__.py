"""Records what devices do, as a trace for Perfetto or as a picture."""

from ._trace import Trace

__all__ = ["Trace"]

Trace.__module__ = __name__
