"""A Griffe extension that documents the calls of graphs and of blocking mode.

They take their docstrings from the awaitable calls at import, which their source does not show.
"""

import inspect
from typing import Any

import griffe

MIRRORS = "aioze.blocking.", "aioze._graphs.graph.Graph."


class Mirrored(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **kwargs: Any) -> None:
        if obj.docstring or obj.name.startswith("_") or not obj.path.startswith(MIRRORS):
            return
        try:
            member = griffe.dynamic_import(obj.path)
        except ImportError:  # Only instances have this attribute.
            return
        if callable(member) and (text := inspect.getdoc(member)):
            obj.docstring = griffe.Docstring(text, parent=obj)
