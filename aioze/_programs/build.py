"""Builds a driver's module from source, binaries or other modules.

Every function here may block, so all of them run in worker threads.
"""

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
from .toolchain import PTX_EXTENSION, SOURCE_EXTENSION

Built: TypeAlias = tuple[NativeModule | None, Blueprint]
"""The driver's module and its blueprint. A partial build has only the blueprint."""

# What starts a binary that is source, for the CPU driver to compile. cpu/programs.c describes it.
_SOURCE_PREFIX = b"// aioze: OpenCL C\n#line 1\n"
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
    source = source.replace("\n\ufeff", "\n")  # Joined files each bring a byte order mark.
    options = headers.with_bundled(source, options)
    if language == "cuda":
        options = options + ["--relocatable-device-code=true"] * partial
        nvrtc = compilers.for_cuda(hardware)
        try:
            unit = nvrtc.build(source, options)
        except compilers.MissingCompilerError as error:
            raise UnsupportedError(f"{error}; {nvrtc.hint}") from None
        finish = _keep_partial if partial else _create
        return finish(context, [unit._replace(flags=for_back_end(options))])
    if not image_header.is_needed(context, source, options):
        return _from_opencl(context, *move_macros(source, options), partial)
    try:
        return _from_opencl(
            context, *image_header.prepend(context.images, source, options), partial
        )
    except BuildError as error:
        failure = error
    # The source may use a type of image that the header lacks. Built without the header, its other
    # kernels can still run.
    try:
        return _from_opencl(context, *move_macros(source, options), partial)
    except (BuildError, UnsupportedError):
        raise failure from None


def _from_opencl(context: Context, source: str, options: list[str], partial: bool) -> Built:
    """Build with the first compiler that works, or else let the CPU driver compile the source."""
    hardware = context.hardware
    finish = _keep_partial if partial else _create
    flags = for_back_end(with_standard(options))
    with_options = source, (*for_front_end(options), "-cl-kernel-arg-info")
    reasons = []
    for compiler in compilers.for_opencl(hardware):
        try:
            unit = _compile(hardware, compiler, with_options, partial)
            return finish(context, [unit._replace(flags=flags, sources=(with_options,))])
        except compilers.MissingCompilerError as error:
            reasons.append(str(error))
        except UnsupportedError:
            if SOURCE_EXTENSION not in hardware.extensions:
                raise
    if SOURCE_EXTENSION in hardware.extensions:
        return finish(context, [_for_the_driver_to_compile(with_options)])
    reasons.append(compiler.hint if reasons else "no compiler is known for it")
    raise UnsupportedError(f"cannot build OpenCL C for {hardware.name}: {'; '.join(reasons)}")


def _compile(hardware: Hardware, compiler: Compiler, source: Source, partial: bool) -> Unit:
    """Run the compiler. If that fails, say whether doubles or the default standard are to blame."""
    text, options = source

    def attempt(*more: str) -> Unit:
        if partial and compiler.links_sources:
            return compiler.link([(text, (*options, *more))], check_only=True)
        return compiler.build(text, [*options, *more])

    try:
        return attempt()
    except BuildError as error:
        if not hardware.has_fp64 and re.search(r"error: .*requires cl_khr_fp64", error.log):
            raise _lacks_doubles(hardware) from error
        if with_standard(options) == list(options):  # The user chose the standard.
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
    text, options = source
    return Unit(_SOURCE_PREFIX + text.encode(), options, sources=(source,))


def _check_size(size: int) -> None:
    if size > _LARGEST_BINARY:
        raise BuildError(
            f"a binary has at most {_LARGEST_BINARY >> 20} MiB, and this has {size} bytes or more"
        )


def _read_file(path: Path) -> bytes:
    with path.open("rb") as file:
        _check_size(os.fstat(file.fileno()).st_size)
        data = bytearray()
        while block := file.read(1 << 20):  # A FIFO or a device tells no size, and may never end.
            data += block
            _check_size(len(data))
    return bytes(data)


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
    if restored := saved.unpack(data):
        for unit in restored.units:
            trial.vouch(unit.data)
        if not (constants or options or partial):
            return _create(
                context, restored.units, restored.wide, restored.offsets, restored.native
            )
    units = _with_flags(restored.units if restored else [Unit(data)], options)
    if constants:
        _, blueprint = _keep_partial(context, units)
        units = _with_constants(units, pack_constants(blueprint.facts, constants, context.hardware))
    return (_keep_partial if partial else _create)(context, units)


def from_blueprints(context: Context, blueprints: list[Blueprint], options: list[str]) -> Built:
    """Link the units of several modules into one module."""
    hardware = context.hardware
    units = _with_flags([unit for blueprint in blueprints for unit in blueprint.units], options)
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
        return _create(context, units)
    except UnsupportedError:
        if SOURCE_EXTENSION not in hardware.extensions or not all(unit.sources for unit in units):
            raise
    # The CPU runtime does not take these units, but it can compile and link their sources.
    return _create(context, list(map(_for_the_driver_to_compile, sources)))


def variant(
    context: Context,
    blueprint: Blueprint,
    constants: Mapping[int, bytes],
    wide: bool,
    offsets: bool,
) -> NativeModule:
    """Build a module again: with other constants, or also wide, or also for global offsets."""
    units = _with_constants(blueprint.units, constants)
    module, _ = _create(context, units, blueprint.wide or wide, blueprint.offsets or offsets)
    return module


def _with_flags(units: Sequence[Unit], flags: list[str]) -> list[Unit]:
    return [unit._replace(flags=(*unit.flags, *flags)) for unit in units]


def _with_constants(units: Sequence[Unit], constants: Mapping[int, bytes]) -> list[Unit]:
    return [unit._replace(constants={**unit.constants, **constants}) for unit in units]


def _read(hardware: Hardware, data: bytes) -> Binary:
    """Tell the data's format and read its facts. Where it tells none, the worst is assumed."""
    if data.startswith(spirv.MAGICS):
        binary = spirv.read(data)
        if hardware.spirv_version < (1, 0):
            raise UnsupportedError(f"{hardware.name} takes no SPIR-V; compile() the source instead")
        if binary.needs_fp64 and not hardware.has_fp64:
            raise _lacks_doubles(hardware)
        return binary
    if data.startswith(_SOURCE_PREFIX):
        prints = b"printf" in data or bool(cache.included_names(data.decode(errors="replace")))
        return Binary(data, prints=prints, has_globals=True, shares_state=True)
    takes_ptx = PTX_EXTENSION in hardware.extensions
    if takes_ptx and not data.startswith(elf.MAGIC):
        if b".version" not in data or b"\0" in data.rstrip(b"\0"):
            raise BuildError("the binary is neither PTX nor a cubin; give source to compile()")
        return ptx.read(data)
    variables = elf.read_variables(data) if data.startswith(elf.MAGIC) else {}
    binary = Binary(data, prints=True, variables=variables, shares_state=True, is_machine_code=True)
    binary.offsets = "never" if takes_ptx else "always"
    return binary


def _merge(binaries: Sequence[Binary]) -> Binary:
    """Return the facts of the module that these binaries make together."""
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
        facts.has_globals |= binary.has_globals
        facts.shares_state |= binary.shares_state
        facts.is_machine_code |= binary.is_machine_code
        if facts.offsets != "never":
            facts.offsets = binary.offsets
    return facts


def _keep_partial(context: Context, units: Sequence[Unit]) -> Built:
    """Read and check the units, for a later link. The driver does not see them yet."""
    facts = _merge([_read(context.hardware, unit.data) for unit in units if unit.data])
    return None, Blueprint(tuple(units), facts)


def _create(
    context: Context,
    units: Sequence[Unit],
    wide: bool = False,
    offsets: bool = False,
    native: bytes | None = None,
) -> tuple[NativeModule, Blueprint]:
    """Have the driver build the units, or load the `native` code that it once made of them."""
    hardware = context.hardware
    binaries = [_read(hardware, unit.data) for unit in units]
    for unit, binary in zip(units, binaries, strict=True):
        binary.signatures = declared.apply(binary.signatures, unit.types)
    facts = _merge(binaries)
    loaded_spirv = binaries[0].spirv and native is None and not any(unit.sources for unit in units)
    if loaded_spirv and not (facts.signatures or facts.exports):
        raise BuildError("the SPIR-V module has no kernel and exports nothing; is it cut off?")
    if len({binary.spirv for binary in binaries}) > 1:
        raise UnsupportedError(
            f"{hardware.name} cannot link SPIR-V with source; build every module in the same way"
        )
    if facts.has_globals and native is None:
        # A second build would not share the globals, so this one must suit every launch.
        wide = narrow_limit(hardware) is not None
        offsets = True
    adds_offset = offsets and facts.offsets == "on request"
    added_flags = [WIDE] * wide + ["-ze-take-global-address"] * bool(facts.variables)
    inputs = []
    for unit, binary in zip(units, binaries, strict=True):
        data = ptx.with_offset(binary.data) if adds_offset else binary.data
        flags = [*unit.flags, *(flag for flag in added_flags if flag not in unit.flags)]
        constants = {key: value for key, value in unit.constants.items() if key in binary.constants}
        inputs.append(Input(data, " ".join(map(_quoted, flags)), constants))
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
    return module, Blueprint(tuple(units), facts, wide, adds_offset or facts.offsets == "always")


def _quoted(flag: str) -> str:
    """Quote the path of an `-I`, which is the only flag that can still have a space in it.

    PoCL takes no quotes around the `-I` itself.
    """
    return f'{flag[:2]} "{flag[2:]}"' if " " in flag else flag


def _ask_driver(
    context: Context, inputs: list[Input], is_spirv: bool, facts: Binary
) -> NativeModule:
    """Have the driver build the inputs, and add the likely cause or the remedy to its errors."""
    on_cpu_driver = SOURCE_EXTENSION in context.hardware.extensions
    if on_cpu_driver:
        toolchain.offer_cpu_runtime()
    try:
        if is_spirv:
            trial.check(context.hardware, inputs, on_cpu_driver)
        if is_spirv and on_cpu_driver and facts.prints:
            inputs = [each._replace(data=spirv_printf.adapt(each.data)) for each in inputs]
        return context.modules.build(inputs, is_spirv, facts.variables)
    except BuildError as error:
        if reason := link_faults.unresolved(facts.imports - facts.exports):
            raise BuildError(reason, error.log) from None
        raise
    except UnsupportedError as error:
        if context.hardware.vendor_id == INTEL and is_spirv and not on_cpu_driver:
            raise UnsupportedError(
                f"Intel's driver cannot build SPIR-V: {error}; {toolchain.INSTALL_INTEL}"
            ) from None
        if not on_cpu_driver:
            raise
        raise UnsupportedError(
            f"cannot run this program on the CPU: {error}; {toolchain.INSTALL_CPU}"
        ) from None


def _signatures_in(log: str) -> dict[str, Signature]:
    """Read the declarations that the CPU driver writes to the log of a build from source."""
    parameters: defaultdict[str, list[Parameter]] = defaultdict(list)
    for line in log.splitlines():
        if line.startswith("@argument\t"):
            _, kernel, *declaration = line.split("\t")
            parameters[kernel].append(from_declaration(*declaration))
    return {kernel: Signature(tuple(found)) for kernel, found in parameters.items()}
