"""From source or a binary to a module of the driver's. All of it blocks."""

import os
import struct
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import TypeAlias

from .._errors import BuildError, UnsupportedError
from .._ze.context import Context
from .._ze.modules import NativeModule
from . import compilers, ptx, spirv, toolchain
from .arguments import pack_number
from .compile_worker import command_line
from .signature import Binary, Parameter, Signature, from_declaration

Built: TypeAlias = tuple[NativeModule, Binary]

# The CPU driver's native format; cpu/programs.c describes it.
_SOURCE_EXTENSION = "AIOZE_native_opencl_source"
_SOURCE_MARK = "// aioze: OpenCL C\n#line 1\n"
# Flags that act when the driver turns SPIR-V into machine code.
_BACK_END = ("-cl-opt-disable", "-cl-fast-relaxed-math", "-cl-mad-enable", "-cl-denorms-are-zero")


def from_source(context: Context, source: str, language: str, options: list[str]) -> Built:
    hardware = context.hardware
    if language == "cuda":
        return _create(context, ptx.read(compilers.for_cuda(hardware).compile(source, options)))
    flags = [each for each in options if each.startswith("-ze-") or each in _BACK_END]
    options = [each for each in options if not each.startswith("-ze-")] + ["-cl-kernel-arg-info"]
    if not any(each.startswith("-cl-std=") for each in options):
        options.append("-cl-std=CL2.0")
    reasons = []
    for compiler in compilers.for_opencl(hardware):
        try:
            data = compiler.compile(source, options)
            return _create(context, _read(context, data), flags)
        except UnsupportedError as error:
            reasons.append(str(error))
    if _SOURCE_EXTENSION in hardware.extensions:
        return _let_the_driver_compile(context, source, options)
    raise UnsupportedError(f"cannot build OpenCL C for {hardware.name}: {'; '.join(reasons)}")


def _let_the_driver_compile(context: Context, source: str, options: list[str]) -> Built:
    binary = Binary((_SOURCE_MARK + source).encode(), prints="printf" in source)
    module, _ = _create(context, binary, options)
    parameters: defaultdict[str, list[Parameter]] = defaultdict(list)
    for line in module.log.splitlines():
        if line.startswith("@argument\t"):
            _, kernel, *declaration = line.split("\t")
            parameters[kernel].append(from_declaration(*declaration))
    binary.signatures = {kernel: Signature(tuple(found)) for kernel, found in parameters.items()}
    return module, binary


def from_binary(
    context: Context,
    origin: bytes | str | os.PathLike[str],
    constants: Mapping[int, object],
    options: list[str],
) -> Built:
    binary = _read(context, origin if isinstance(origin, bytes) else Path(origin).read_bytes())
    packed = {}
    for key, value in constants.items():
        if key not in binary.constants:
            raise ValueError(
                f"the module has no specialization constant {key!r}; "
                f"its ids are {sorted(binary.constants)}"
            )
        packed[key] = pack_number(binary.constants[key], value, f"specialization constant {key}")
    return _create(context, binary, options, packed)


def _read(context: Context, data: bytes) -> Binary:
    hardware = context.hardware
    if not data:
        raise BuildError("the binary is empty")
    if data.startswith(spirv.MAGICS):
        binary = spirv.read(data)
        if hardware.spirv_version < (1, 0):
            raise UnsupportedError(f"{hardware.name} takes no SPIR-V; compile() the source instead")
        if binary.needs_fp64 and not hardware.has_fp64:
            raise UnsupportedError(f"the program uses double, and {hardware.name} has no fp64")
        return binary
    if data.startswith(b"\x7fELF"):
        _check_elf(data)
    elif "AIOZE_native_ptx" in hardware.extensions:
        if b".version" not in data or b"\0" in data.rstrip(b"\0"):
            raise BuildError("the binary is neither PTX nor a cubin")
        return ptx.read(data)
    return Binary(data, prints=True)


def _check_elf(data: bytes) -> None:
    """NVIDIA's driver is not told the length of a binary, and would read past a short one."""
    try:
        programs, sections = struct.unpack_from("<QQ", data, 32)
        program_size, program_count, size, count = struct.unpack_from("<4H", data, 54)
        ends = [programs + program_size * program_count, sections + size * count]
        for i in range(count):
            kind, _, _, offset, length = struct.unpack_from("<IQQQQ", data, sections + i * size + 4)
            if kind <= 4:  # the standard kinds that have content
                ends.append(offset + length)
        if max(ends) <= len(data):
            return
    except (struct.error, OverflowError):
        pass
    raise BuildError("the ELF binary is cut off")


def _create(
    context: Context,
    binary: Binary,
    flags: list[str] | None = None,
    constants: Mapping[int, bytes] | None = None,
) -> Built:
    on_opencl = _SOURCE_EXTENSION in context.hardware.extensions
    if on_opencl:
        toolchain.offer_cpu_runtime()
    line = command_line(flags or []).decode()
    try:
        return context.modules.create(binary.data, binary.spirv, line, constants or {}), binary
    except UnsupportedError as error:
        if not on_opencl:
            raise
        raise UnsupportedError(
            f"cannot run this program on the CPU: {error}; {toolchain.INSTALL_CPU}"
        ) from None
