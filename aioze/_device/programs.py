from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal

from .._errors import DeviceLostError
from .._programs.module import Loaded, Module
from .._programs.options import normalize
from .base import DeviceBase

if TYPE_CHECKING:
    from .._programs.build import Built


class Building(DeviceBase):
    """The part of `Device` that makes modules."""

    __slots__ = ()

    async def compile(
        self,
        source: str,
        *,
        language: Literal["opencl", "cuda"] = "opencl",
        options: Iterable[str] = (),
    ) -> Module:
        """Build OpenCL C, or CUDA C on an NVIDIA GPU, off the loop and through a disk cache."""
        if not isinstance(source, str):
            raise TypeError(f"the source is a str, not {type(source).__name__}")
        if "\0" in source:
            raise ValueError("the source contains a NUL character")
        if language not in ("opencl", "cuda"):
            raise ValueError(f"language is 'opencl' or 'cuda', not {language!r}")
        arguments = source.removeprefix("\ufeff") + "\n", language, normalize(options)
        return await self._build("from_source", *arguments)

    async def load(
        self,
        binary: bytes | bytearray | memoryview | str | os.PathLike[str],
        *,
        constants: Mapping[int, float] | None = None,
        options: Iterable[str] = (),
    ) -> Module:
        """Load SPIR-V or the device's native binary, from bytes or a path.

        `constants` maps the ids of SPIR-V specialization constants to their values.
        """
        if isinstance(binary, bytearray | memoryview):
            binary = bytes(binary)
        if not isinstance(binary, bytes | str | os.PathLike):
            raise TypeError(f"the binary is bytes or a path, not {type(binary).__name__}")
        return await self._build("from_binary", binary, dict(constants or {}), normalize(options))

    async def _build(self, step: str, *arguments: Any) -> Module:
        lifetime, scheduler = self._lifetime, self._scheduler
        scheduler.poller.check_loop()
        scheduler.check_usable()

        def work() -> Module:
            from .._programs import build  # It is slow to import, and this is off the loop.

            built: Built = getattr(build, step)(lifetime.context, *arguments)
            return Module(Loaded(*built, lifetime.unload), scheduler.allocator)

        try:
            module = await lifetime.builders.run(work)
        except DeviceLostError as error:
            scheduler.engines.lose(error)
            raise
        scheduler.check_usable()
        return module
