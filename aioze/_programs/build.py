"""From source or binaries to a module of the driver's. All of it blocks."""

import os
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TypeAlias

from .._errors import BuildError, UnsupportedError
from .._ze.context import Context
from .._ze.hardware import INTEL, Hardware
from .._ze.modules import Input, NativeModule
from . import (
    cache,
    compilers,
    declared,
    elf,
    headers,
    image_header,
    link_faults,
    ptx,
    saved,
    spirv,
    spirv_printf,
    toolchain,
    trial,
)
from .arguments import narrow_limit
from .binary import Binary
from .blueprint import WIDE, Blueprint, Source, Unit, pack_constants
from .compilers import Compiler
from .options import for_back_end, for_front_end, move_macros, with_standard
from .signature import Parameter, Signature, from_declaration

Built: TypeAlias = tuple[NativeModule | None, Blueprint]
"""A partial program has no module."""

# The CPU driver's format for source; cpu/programs.c describes it.
_SOURCE_EXTENSION = "AIOZE_native_opencl_source"
_SOURCE_PREFIX = b"// aioze: OpenCL C\n#line 1\n"
_PTX_EXTENSION = "AIOZE_native_ptx"
_LARGEST_BINARY = 512 << 20
_OLD_STANDARD = "-cl-std=CL1.2"


def from_file(
    context: Context, path: Path, language: str, options: list[str], partial: bool
) -> Built:
    source = path.read_text("utf-8", "replace")  # An old file may have Latin-1 in its comments.
    try:
        return from_source(context, source, language, [f"-I{path.parent}", *options], partial)
    except (BuildError, ValueError) as error:
        error.add_note(f"The source is the file {path}")
        raise


def from_source(
    context: Context, source: str, language: str, options: list[str], partial: bool
) -> Built:
    hardware = context.hardware
    if "\0" in source:
        raise ValueError("the source contains a NUL character; give a binary to device.load()")
    source = source.removeprefix("\ufeff") + "\n"
    _check_encoding(source)
    source = source.replace("\n\ufeff", "\n")  # Files that were joined bring their own marks.
    options = headers.with_bundled(source, options)
    if language == "cuda":
        options = options + ["--relocatable-device-code=true"] * partial
        nvrtc = compilers.for_cuda(hardware)
        try:
            unit = nvrtc.build(source, options)
        except compilers.MissingCompilerError as error:
            raise UnsupportedError(f"{error}; {nvrtc.hint}") from None
        return (_keep if partial else create)(context, [unit._replace(flags=for_back_end(options))])
    if not image_header.is_needed(context, source, options):
        return _from_opencl(context, *move_macros(source, options), partial)
    try:
        return _from_opencl(
            context, *image_header.prepend(context.images, source, options), partial
        )
    except BuildError as error:
        failure = error
    try:  # It may use a type of image that the header lacks. Its other kernels can still run.
        return _from_opencl(context, *move_macros(source, options), partial)
    except (BuildError, UnsupportedError):
        raise failure from None


def _from_opencl(context: Context, source: str, options: list[str], partial: bool) -> Built:
    hardware, finish = context.hardware, _keep if partial else create
    flags = for_back_end(with_standard(options))
    options = [*for_front_end(options), "-cl-kernel-arg-info"]
    sources, reasons = ((source, tuple(options)),), []
    for compiler in compilers.for_opencl(hardware):
        try:
            unit = _compile(hardware, compiler, sources[0], partial)
            return finish(context, [unit._replace(flags=flags, sources=sources)])
        except compilers.MissingCompilerError as error:
            reasons.append(str(error))
        except UnsupportedError:
            if _SOURCE_EXTENSION not in hardware.extensions:
                raise
    if _SOURCE_EXTENSION in hardware.extensions:
        return finish(context, [_for_the_driver_to_compile(sources[0])])
    reasons.append(compiler.hint if reasons else "no compiler is known for it")
    raise UnsupportedError(f"cannot build OpenCL C for {hardware.name}: {'; '.join(reasons)}")


def _compile(hardware: Hardware, compiler: Compiler, source: Source, partial: bool) -> Unit:
    def attempt(*more: str) -> Unit:
        text, options = source[0], [*source[1], *more]
        if partial and compiler.links_sources:
            return compiler.link([(text, tuple(options))], check_only=True)
        return compiler.build(text, options)

    try:
        return attempt()
    except BuildError as error:
        if not hardware.has_fp64 and re.search(r"error: .*requires cl_khr_fp64", error.log):
            raise _lacks_doubles(hardware) from error
        if with_standard(source[1]) == list(source[1]):
            raise
        failure = error
    try:
        attempt(_OLD_STANDARD)
    except BuildError:
        raise failure from None
    raise BuildError(
        "the source does not compile as OpenCL C 2.0, the default, but does as 1.2; "
        f"pass options=[{_OLD_STANDARD!r}]",
        failure.log,
    )


def _lacks_doubles(hardware: Hardware) -> UnsupportedError:
    return UnsupportedError(f"the program uses double, and {hardware.name} has no fp64; use float")


def _check_encoding(source: str) -> None:
    try:
        source.encode()
    except UnicodeEncodeError as error:
        line = source.count("\n", 0, error.start) + 1
        raise ValueError(
            f"line {line} of the source has a lone surrogate; check its file's encoding"
        ) from None


def _for_the_driver_to_compile(source: Source) -> Unit:
    return Unit(_SOURCE_PREFIX + source[0].encode(), source[1], {}, (source,))


def _check_size(size: int) -> None:
    if size > _LARGEST_BINARY:
        raise BuildError(f"a binary has at most {_LARGEST_BINARY >> 20} MiB, and this is larger")


def _read_file(path: Path) -> bytes:
    with path.open("rb") as file:
        _check_size(os.fstat(file.fileno()).st_size)
        pieces = bytearray()
        while piece := file.read(1 << 20):  # A pipe or a device tells no size, and may never end.
            pieces += piece
            _check_size(len(pieces))
    return bytes(pieces)


def from_binary(
    context: Context,
    origin: bytes | str | os.PathLike[str],
    constants: Mapping[int, object],
    options: list[str],
    partial: bool,
) -> Built:
    data = origin if isinstance(origin, bytes) else _read_file(Path(origin))
    if not data:
        raise BuildError("the binary is empty")
    _check_size(len(data))
    found = saved.unpack(data)
    for unit in found.units if found else ():
        trial.vouch(unit.data)
    if found and not (constants or options or partial):
        return create(context, found.units, found.wide, found.offsets, found.native)
    units = _with_flags(found.units if found else [Unit(data, (), {})], options)
    if constants:
        packed = pack_constants(_keep(context, units)[1].facts, constants, context.hardware)
        units = _with_constants(units, packed)
    return (_keep if partial else create)(context, units)


def from_programs(context: Context, programs: list[Blueprint], options: list[str]) -> Built:
    hardware = context.hardware
    units = _with_flags([unit for program in programs for unit in program.units], options)
    more = for_front_end(options)
    sources = [(text, (*flags, *more)) for unit in units for text, flags in unit.sources]
    compiler = next(compilers.for_opencl(hardware), None)
    if sources and compiler and compiler.links_sources:
        flags = tuple(dict.fromkeys(flag for unit in units if unit.sources for flag in unit.flags))
        try:
            linked = compiler.link(sources)._replace(flags=flags, sources=tuple(sources))
        except compilers.MissingCompilerError as error:
            raise UnsupportedError(f"{error}; {compiler.hint}") from None
        log = "\n".join(unit.log for unit in units if unit.sources and unit.log)
        units = [linked._replace(log=log), *(unit for unit in units if not unit.sources)]
    try:
        return create(context, units)
    except UnsupportedError:
        if _SOURCE_EXTENSION not in hardware.extensions or not all(u.sources for u in units):
            raise
    return create(context, list(map(_for_the_driver_to_compile, sources)))


def variant(
    context: Context, program: Blueprint, constants: Mapping[int, bytes], wide: bool, offsets: bool
) -> NativeModule:
    units = _with_constants(program.units, constants)
    return create(context, units, program.wide or wide, program.offsets or offsets)[0]


def _with_flags(units: Sequence[Unit], flags: list[str]) -> list[Unit]:
    return [unit._replace(flags=(*unit.flags, *flags)) for unit in units]


def _with_constants(units: Sequence[Unit], constants: Mapping[int, bytes]) -> list[Unit]:
    return [unit._replace(constants={**unit.constants, **constants}) for unit in units]


def _read(hardware: Hardware, data: bytes) -> Binary:
    if data.startswith(spirv.MAGICS):
        binary = spirv.read(data)
        if hardware.spirv_version < (1, 0):
            raise UnsupportedError(f"{hardware.name} takes no SPIR-V; compile() the source instead")
        if binary.needs_fp64 and not hardware.has_fp64:
            raise _lacks_doubles(hardware)
        return binary
    if data.startswith(_SOURCE_PREFIX):
        prints = b"printf" in data or bool(cache.included_names(data.decode(errors="replace")))
        return Binary(data, prints=prints, stateful=True, shares_state=True)
    takes_ptx = _PTX_EXTENSION in hardware.extensions
    if takes_ptx and not data.startswith(elf.MAGIC):
        if b".version" not in data or b"\0" in data.rstrip(b"\0"):
            raise BuildError("the binary is neither PTX nor a cubin")
        return ptx.read(data)
    variables = elf.read_variables(data) if data.startswith(elf.MAGIC) else {}
    binary = Binary(data, prints=True, variables=variables, shares_state=True, opaque=True)
    binary.offsets = "never" if takes_ptx else "always"
    return binary


def _merge(binaries: Sequence[Binary]) -> Binary:
    facts = Binary(b"")
    for binary in binaries:
        if twice := sorted(facts.signatures.keys() & binary.signatures.keys()):
            raise BuildError(f"more than one module defines the kernel {twice[0]!r}")
        for key, constant in binary.constants.items():
            if facts.constants.setdefault(key, constant) != constant:
                raise BuildError(f"the modules give specialization constant {key} different types")
        facts.signatures |= binary.signatures
        facts.variables |= binary.variables
        facts.imports |= binary.imports
        facts.exports |= binary.exports
        facts.prints |= binary.prints
        facts.stateful |= binary.stateful
        facts.shares_state |= binary.shares_state
        facts.opaque |= binary.opaque
        if facts.offsets != "never":
            facts.offsets = binary.offsets
    return facts


def _keep(context: Context, units: Sequence[Unit]) -> Built:
    facts = _merge([_read(context.hardware, unit.data) for unit in units if unit.data])
    return None, Blueprint(tuple(units), facts)


def create(
    context: Context,
    units: Sequence[Unit],
    wide: bool = False,
    offsets: bool = False,
    native: bytes | None = None,
) -> tuple[NativeModule, Blueprint]:
    """`native` is what the driver once made of these units."""
    hardware = context.hardware
    binaries = [_read(hardware, unit.data) for unit in units]
    for unit, binary in zip(units, binaries, strict=True):
        binary.signatures = declared.apply(binary.signatures, unit.types)
    facts = _merge(binaries)
    loaded_spirv = binaries[0].spirv and native is None and not any(u.sources for u in units)
    if loaded_spirv and not (facts.signatures or facts.exports):
        raise BuildError("the SPIR-V module has no kernel and exports nothing; is it cut off?")
    if len({binary.spirv for binary in binaries}) > 1:
        raise UnsupportedError(f"{hardware.name} cannot link SPIR-V with source")
    if facts.stateful and native is None:  # It can have no variants, so it must suit every launch.
        wide, offsets = narrow_limit(hardware) is not None, True
    offsets = facts.offsets == "always" or (offsets and facts.offsets == "on request")
    extra = [WIDE] * wide + ["-ze-take-global-address"] * bool(facts.variables)
    inputs = [
        Input(
            ptx.with_offset(binary.data) if offsets and facts.offsets != "always" else binary.data,
            " ".join(map(_quoted, [*unit.flags, *(x for x in extra if x not in unit.flags)])),
            {key: value for key, value in unit.constants.items() if key in binary.constants},
        )
        for unit, binary in zip(units, binaries, strict=True)
    ]
    try:
        if native is None:
            module = _ask_driver(context, inputs, binaries[0].spirv, facts)
        else:
            module = _ask_driver(context, [Input(native, "", {})], False, facts)
    except BuildError as error:
        for unit in units:
            if unit.log:
                error.add_note(f"The compiler had warned:\n{unit.log.strip()}")
        raise
    if units[0].data.startswith(_SOURCE_PREFIX):
        facts.signatures = _signatures_in(module.log)
        module.log = re.sub(r"^@argument\t.*\n?", "", module.log, flags=re.M)
        facts.prints |= any("printf" in flag for unit in units for flag in unit.flags)
    wide = wide or all(WIDE in unit.flags for unit in units)
    return module, Blueprint(tuple(units), facts, wide, offsets)


def _quoted(flag: str) -> str:
    """Only `-I` can still have a space. PoCL takes no quote around the flag's name."""
    return f'{flag[:2]} "{flag[2:]}"' if " " in flag else flag


def _ask_driver(
    context: Context, inputs: list[Input], is_spirv: bool, facts: Binary
) -> NativeModule:
    on_opencl = _SOURCE_EXTENSION in context.hardware.extensions
    if on_opencl:
        toolchain.offer_cpu_runtime()
    try:
        if is_spirv:
            trial.check(context.hardware, inputs, on_opencl)
        if is_spirv and on_opencl and facts.prints:
            inputs = [each._replace(data=spirv_printf.adapt(each.data)) for each in inputs]
        return context.modules.build(inputs, is_spirv, facts.variables)
    except BuildError as error:
        if reason := link_faults.unresolved(facts.imports - facts.exports):
            raise BuildError(reason, error.log) from None
        raise
    except UnsupportedError as error:
        if context.hardware.vendor_id == INTEL and is_spirv and not on_opencl:
            raise UnsupportedError(
                f"Intel's driver cannot build SPIR-V: {error}; {toolchain.INSTALL_INTEL}"
            ) from None
        if not on_opencl:
            raise
        raise UnsupportedError(
            f"cannot run this program on the CPU: {error}; {toolchain.INSTALL_CPU}"
        ) from None


def _signatures_in(log: str) -> dict[str, Signature]:
    parameters: defaultdict[str, list[Parameter]] = defaultdict(list)
    for line in log.splitlines():
        if line.startswith("@argument\t"):
            _, kernel, *declaration = line.split("\t")
            parameters[kernel].append(from_declaration(*declaration))
    return {kernel: Signature(tuple(found)) for kernel, found in parameters.items()}
