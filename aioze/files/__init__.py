"""Loads and saves safetensors, `.npy` and `.npz` files, in bounded host memory."""

from ._loading import load
from ._saving import save

__all__ = ["load", "save"]

for _name in __all__:  # Tracebacks and reprs then show the public names.
    globals()[_name].__module__ = __name__
