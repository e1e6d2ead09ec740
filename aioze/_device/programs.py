"""The methods of `Device` that compile, load and link modules."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from .._errors import BuildError, UnsupportedError, name_given
from .._programs.module import Module
from .._programs.options import normalize
from .._ze.context import Context
from .base import DeviceBase

if TYPE_CHECKING:
    from .._programs.build import Built


def _advice_on(source: str, language: str) -> str | None:
    """Advice for a source that did not compile, if it looks like a file's name or like CUDA C."""
    if source.endswith((".cl", ".cu")) and "\n" not in source:
        return f"A str is the source itself. To compile a file, pass pathlib.Path({source!r})."
    if language == "opencl" and "__global__" in source:
        return "The source looks like CUDA C, which takes language='cuda' and an NVIDIA GPU."
    return None


class Building(DeviceBase):
    """The part of `Device` that makes modules."""

    __slots__ = ()

    async def compile(
        self,
        source: str | os.PathLike[str],
        *,
        language: Literal["opencl", "cuda"] = "opencl",
        options: Iterable[str] = (),
        partial: bool = False,
    ) -> Module:
        """Build OpenCL C, or CUDA C on an NVIDIA GPU, off the loop and through a disk cache.

        A `str` is the source itself. A `pathlib.Path` names a file of UTF-8, whose folder comes
        first on the include path. A `partial` module may use names that it does not define, and is
        only good for `link`. The compiler's warnings are in `Module.log`.

        It raises `BuildError` with the compiler's messages, `UnsupportedError` if no compiler is
        installed for the language and the device, `OSError` for a file that cannot be read, and
        `ClosedError` or `DeviceLostError` for the device. Cancelling ends only the wait.

        On an Intel GPU the compiler is `ocloc`, or else `libigdfcl`, or else that of the extra
        `[cpu]`. Extensions that only some chips have, such as the matrix instructions, need
        `ocloc`. On a chip without `double`, a literal such as 0.1 is a `float`. `get_work_dim()` is
        the highest dimension with more than one work-item, since Level Zero passes no count. On
        NVIDIA, a `-D` option with a space, a quote or a backslash raises the line numbers in
        messages by two for each macro.
        """
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"the source is a str or a pathlib.Path, not {name_given(source)}")
        if language not in ("opencl", "cuda"):
            raise ValueError(f"language is 'opencl' or 'cuda', not {language!r}")
        origin = source if isinstance(source, str) else Path(source).absolute()
        arguments = language, normalize(options), bool(partial)

        def work(context: Context) -> Built:
            from .._programs.build import from_file, from_source

            if isinstance(origin, str):
                return from_source(context, origin, *arguments)
            return from_file(context, origin, *arguments)

        try:
            return await self._build(work)
        except BuildError as error:
            if isinstance(origin, str) and (advice := _advice_on(origin, language)):
                error.add_note(advice)
            raise

    async def load(
        self,
        binary: bytes | bytearray | memoryview | str | os.PathLike[str],
        *,
        constants: Mapping[int, float] | None = None,
        options: Iterable[str] = (),
        partial: bool = False,
    ) -> Module:
        """Load SPIR-V or the device's native binary, from bytes or a path.

        `constants` maps the ids of SPIR-V specialization constants to their values.

        It raises `BuildError` for a binary that is damaged or that the driver rejects,
        `UnsupportedError` for one that needs what the device lacks, `OSError` for a file that
        cannot be read, and `ClosedError` or `DeviceLostError` for the device. Cancelling ends only
        the wait.

        A binary is code, so load only those that you trust.
        """
        if isinstance(binary, bytearray | memoryview):
            binary = bytes(binary)
        if not isinstance(binary, bytes | str | os.PathLike):
            raise TypeError(f"the binary is bytes or a path, not {name_given(binary)}")
        arguments = binary, dict(constants or {}), normalize(options), bool(partial)

        def work(context: Context) -> Built:
            from .._programs.build import from_binary

            return from_binary(context, *arguments)

        return await self._build(work)

    async def link(self, *modules: Module, options: Iterable[str] = ()) -> Module:
        """Make one new module of several, in which each finds the names that the others define.

        It raises `BuildError` for a name that is missing or is defined twice, `ValueError` for a
        module of another device or one that is given twice, `UnsupportedError` if the device lacks
        "linking", and `ClosedError` for an unloaded module. Cancelling ends only the wait.

        The inputs stay as they were, and keep their options and constants. The new module has
        globals of its own. CUDA C exports its `__device__` functions only from a partial module.
        """
        if not modules:
            raise TypeError("link takes at least one module")
        for module in modules:
            if not isinstance(module, Module):
                raise TypeError(f"link takes modules, not {name_given(module)}")
            if module._services.allocator is not self._runtime.allocator:
                raise ValueError("link was given a module of another device; build it on this one")
            if module._require_blueprint().facts.is_machine_code:
                raise ValueError(
                    "a native binary that aioze did not save cannot be linked; "
                    "load its SPIR-V or compile its source, with partial=True"
                )
        if len(set(modules)) < len(modules):
            raise ValueError("link was given the same module twice")
        if len(modules) > 1 and not self.info.has("linking"):
            raise UnsupportedError(
                f"{self.info.name} lacks the capability 'linking'; compile the sources as one"
            )
        blueprints = [module._require_blueprint() for module in modules]
        flags = normalize(options)

        def work(context: Context) -> Built:
            from .._programs.build import from_blueprints

            return from_blueprints(context, blueprints, flags)

        return await self._build(work)

    async def _build(self, work: Callable[[Context], Built]) -> Module:
        """Make a module in a building thread.

        `work` imports `_programs/build.py` itself, since that is too slow to import on the loop.
        """
        scheduler, services = self._scheduler, self._runtime.services
        scheduler.poller.check_loop()
        scheduler.check_usable()
        module = await self._lifetime.builders.run(
            lambda: Module(*work(services.context), services)
        )
        scheduler.check_usable()
        return module
