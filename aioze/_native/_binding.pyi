from collections.abc import Callable
from typing import Any

class _Lib:
    aioze_ring_advise: Callable[..., int]
    aioze_ring_copy: Callable[..., int]
    aioze_ring_copy_from: Callable[..., int]
    aioze_ring_copy_region: Callable[..., int]
    aioze_ring_execute: Callable[..., int]
    aioze_ring_fill: Callable[..., int]
    aioze_ring_launch: Callable[..., int]
    aioze_ring_prefetch: Callable[..., int]
    aioze_ring_upload: Callable[..., int]
    def __getattr__(self, name: str) -> Any: ...

ffi: Any
lib: _Lib
