"""Runs one compiler library, as a script in a process of its own.

A compiler is hundreds of megabytes of LLVM that can crash, or clash with another LLVM in the
application, and NVIDIA's brings a GPU context along. None of that outlives this process.

Standard input is a JSON request. The binary goes to standard output, and messages to standard
error, so that no folder need be writable. The script imports nothing from aioze, so that it starts
in milliseconds.
"""

import ctypes
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any, TypeAlias

Outcome: TypeAlias = tuple[bytes | None, bytes]
"""A compiler's binary, or None if it refused the source, and its log."""

# The exit statuses, beside 0.
REJECTED = 3  # The source does not compile.
UNAVAILABLE = 4  # The compiler is missing or broken.
UNLINKED = 5  # The sources compile, and do not link.
SHUT_OUT = 6  # The compiler cannot open the GPU.

# Indices into the table of methods of opencl-clang's result.
_GET_IR_SIZE, _GET_IR, _GET_ERROR_LOG = 0, 1, 4

# Indices into OpenCL's dispatch table, and constants of its API.
_GET_DEVICE_IDS, _GET_DEVICE_INFO, _CREATE_CONTEXT = 2, 3, 4
_CREATE_PROGRAM, _GET_PROGRAM_INFO, _GET_BUILD_INFO = 26, 32, 33
_BUILD_PROGRAM, _COMPILE_PROGRAM, _LINK_PROGRAM = 30, 98, 99
_TYPE_GPU = 4
_BINARY_SIZES, _BINARIES, _BUILD_LOG = 0x1165, 0x1166, 0x1183
_DEVICE_UUID, _CAPABILITY_MAJOR, _CAPABILITY_MINOR = 0x106A, 0x4000, 0x4001
_DEVICE_NOT_AVAILABLE, _INVALID_DEVICE = -2, -33
_OUT_OF_MEMORY = -4, -5, -6

_ROUNDING = "-cl-fp32-correctly-rounded-divide-sqrt"
_LINK_OPTIONS = (
    "-cl-denorms-are-zero",
    "-cl-no-signed-zeros",
    "-cl-unsafe-math-optimizations",
    "-cl-finite-math-only",
    "-cl-fast-relaxed-math",
)


class ShutOutError(Exception):
    """The compiler is installed, but cannot open the GPU."""


class LinkError(Exception):
    """A link has failed. The arguments are the log, and the evidence for `link_faults.explain`."""


def load_each(names: list[str], function: str) -> Iterator[ctypes.CDLL]:
    """Yield the libraries that load and have this function. Raise `OSError` if there is none."""
    absent: list[str] = []
    broken: list[str] = []
    for name in names:
        try:
            library = ctypes.CDLL(name)
            getattr(library, function)
        except (OSError, AttributeError) as error:
            is_absent = str(error).startswith(f"{name}: cannot open")
            (absent if is_absent else broken).append(str(error))
        else:
            yield library
    if len(absent) + len(broken) == len(names):
        raise OSError((broken or absent)[0])  # A broken library says more than an absent one.


def methods(handle: c_void_p) -> Callable[..., Any]:
    """Return a way to call the table of functions that an object's first word points to.

    It takes a function's index, its result type, and its arguments as values of `ctypes`.
    """
    table = ctypes.cast(handle, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0]

    def call(index: int, result_type: Any, *args: Any) -> Any:
        return ctypes.CFUNCTYPE(result_type, *map(type, args))(table[index])(*args)

    return call


def ref(value: Any) -> c_void_p:
    return c_void_p(ctypes.addressof(value))


def command_line(options: list[str]) -> bytes:
    return os.fsencode(" ".join(f'"{option}"' if " " in option else option for option in options))


def opencl_clang(request: dict[str, Any]) -> Outcome:
    """Compile OpenCL C to SPIR-V with Intel's front end."""
    library = next(load_each(request["libraries"], "CheckCompileOptions"))
    result = c_void_p()
    source, options = request["source"].encode(), command_line(request["options"])
    extra, unknown = request["target"].encode(), ctypes.create_string_buffer(1024)
    # `Compile` itself ignores an option that it does not know. The check returns a C++ bool.
    if not library.CheckCompileOptions(options, unknown, c_size_t(len(unknown) - 1)) & 0xFF:
        return None, b"unknown options: " + unknown.value
    failed = library.Compile(
        source, None, 0, None, None, c_size_t(0), options, extra, b"300", byref(result)
    )
    if not result:
        return None, f"the compiler failed with error {failed}".encode()
    call = methods(result)
    size = call(_GET_IR_SIZE, c_size_t, result)
    binary = ctypes.string_at(call(_GET_IR, c_void_p, result), size)
    return None if failed or not binary else binary, call(_GET_ERROR_LOG, c_char_p, result) or b""


def nvidia_opencl(request: dict[str, Any]) -> Outcome:
    """Compile OpenCL C to PTX with NVIDIA's OpenCL, which is called without an ICD loader."""
    library = next(load_each(request["libraries"], "clGetExtensionFunctionAddress"))
    null = c_void_p()
    library.clGetExtensionFunctionAddress.restype = c_void_p
    address = library.clGetExtensionFunctionAddress(b"clIcdGetPlatformIDsKHR")
    platform, error = c_void_p(), c_int()
    get_platforms = ctypes.CFUNCTYPE(c_int, c_uint, c_void_p, c_void_p)
    if not address or get_platforms(address)(1, byref(platform), None):
        raise OSError("NVIDIA's OpenCL offers no platform")
    call = methods(platform)
    device = nvidia_device(call, platform, bytes.fromhex(request["uuid"]), int(request["target"]))
    context = c_void_p(
        call(_CREATE_CONTEXT, c_void_p, null, c_uint(1), ref(device), null, null, ref(error))
    )
    if not context:
        raise ShutOutError(why_no_context(error.value))
    return build_opencl(call, context, device, request)


def why_no_context(error: int) -> str:
    if error in (_INVALID_DEVICE, _DEVICE_NOT_AVAILABLE):
        cause = "the GPU admits only one process, as it does in exclusive-process mode"
        cure = "set the default mode with `nvidia-smi -c DEFAULT`, run under MPS"
    elif error in _OUT_OF_MEMORY:
        cause, cure = "the GPU has no memory left for one", "compile before you fill the GPU"
    else:
        cause, cure = "the driver refused one", "check the GPU with `nvidia-smi`"
    return (
        f"NVIDIA's OpenCL compiler needs a context in a process of its own, and {cause} (error "
        f"{error}); {cure}, write CUDA C, or load a native_binary() that was saved elsewhere"
    )


def link_options(units: list[tuple[str, list[str]]]) -> list[list[str]]:
    """Return the lists of options to try a link with, in turn.

    A link makes the machine code of all its units. So it may relax only what every unit relaxes,
    and must round correctly if any unit does.
    """
    shared = [flag for flag in _LINK_OPTIONS if all(flag in options for _, options in units)]
    exact = [_ROUNDING] * any(_ROUNDING in options for _, options in units)
    # OpenCL does not promise that a linker takes the rounding option, so later tries go without.
    return [[*shared, *exact]] * bool(exact) + [shared] * bool(shared) + [[]]


def renumber(log: bytes, source: str) -> bytes:
    """Give a log the line numbers of the user's source.

    NVIDIA's compiler ignores the `#line 1` that ends the text which aioze puts before a source.
    """
    before, directive, _ = f"\n{source}".partition("\n#line 1\n")
    added = before.count("\n") + 1 if directive else 0

    def corrected(match: re.Match[bytes]) -> bytes:
        line = int(match[1])
        return b"<kernel>:%d" % (line - added) if line > added else b"<aioze>:%d" % line

    return re.sub(rb"<kernel>:(\d+)", corrected, log)


def build_opencl(
    call: Callable[..., Any], context: c_void_p, device: c_void_p, request: dict[str, Any]
) -> Outcome:
    """Build the request's source, or link its units, in a context of NVIDIA's OpenCL."""
    null, one, error = c_void_p(), c_uint(1), c_int()
    devices = one, ref(device)

    def create(text: str) -> c_void_p:
        source = c_char_p(text.encode())
        program = call(_CREATE_PROGRAM, c_void_p, context, one, ref(source), null, ref(error))
        return c_void_p(program)

    def log_of(program: c_void_p, failed: int) -> bytes:
        size, what = c_size_t(), c_uint(_BUILD_LOG)
        if program:
            call(_GET_BUILD_INFO, c_int, program, device, what, c_size_t(0), null, ref(size))
        log = ctypes.create_string_buffer(size.value + 1)
        if size:
            call(_GET_BUILD_INFO, c_int, program, device, what, size, ref(log), null)
        return log.value or f"the compiler failed with error {failed}".encode() * bool(failed)

    def ptx_of(program: c_void_p) -> bytes:
        size = c_size_t()
        call(_GET_PROGRAM_INFO, c_int, program, c_uint(_BINARY_SIZES), c_size_t(8), ref(size), null)
        text = ctypes.create_string_buffer(size.value + 1)
        pointer = ref(text)
        call(_GET_PROGRAM_INFO, c_int, program, c_uint(_BINARIES), c_size_t(8), ref(pointer), null)
        return text.value

    def build(source: str, options: list[str]) -> Outcome:
        program, flags = create(source), c_char_p(command_line(options))
        failed = call(_BUILD_PROGRAM, c_int, program, *devices, flags, null, null)
        log = renumber(log_of(program, failed), source)
        if failed and b"ptxas" in log and "-cl-kernel-arg-info" in options:
            # A macro made a kernel without parameters, whose description ptxas cannot parse.
            return build(source, [option for option in options if option != "-cl-kernel-arg-info"])
        return None if failed else ptx_of(program), log

    def evidence(program: c_void_p, unit: tuple[str, list[str]]) -> str:
        """Return the unit's PTX, or else the log of building it alone."""
        text = ptx_of(program)
        if b".version" not in text:
            alone, log = build(*unit)
            text = alone or log
        return text.decode(errors="replace")

    def link(units: list[tuple[str, list[str]]]) -> Outcome:
        programs = [create(source) for source, _ in units]
        warnings = b""
        for program, (source, options) in zip(programs, units, strict=True):
            flags = c_char_p(command_line(options))
            no_headers = c_uint(0), null, null
            failed = call(
                _COMPILE_PROGRAM, c_int, program, *devices, flags, *no_headers, null, null
            )
            log = renumber(log_of(program, failed), source)
            if failed:
                return None, log
            warnings += log
        if request["check_only"]:
            return b"", warnings
        inputs = (c_void_p * len(units))(*programs)
        for options in link_options(units):
            flags = c_char_p(command_line(options) or None)
            arguments = context, *devices, flags, c_uint(len(units)), ref(inputs), null, null
            linked = c_void_p(call(_LINK_PROGRAM, c_void_p, *arguments, ref(error)))
            if not error:
                return ptx_of(linked), warnings
        log = log_of(linked, error.value)
        raise LinkError(log.decode(errors="replace"), list(map(evidence, programs, units)))

    if "units" in request:
        return link(request["units"])
    return build(request["source"], request["options"])


def nvidia_device(
    call: Callable[..., Any], platform: c_void_p, uuid: bytes, capability: int
) -> c_void_p:
    """Return OpenCL's device for the GPU with this UUID, since another GPU may be someone else's.

    A part of a GPU has no UUID in OpenCL. Then any GPU of the same compute capability will do.
    """
    devices, count, alike = (c_void_p * 64)(), c_uint(), []
    room = c_uint(len(devices))
    call(_GET_DEVICE_IDS, c_int, platform, c_uint64(_TYPE_GPU), room, ref(devices), ref(count))

    def read(device: c_void_p, what: int, value: Any) -> Any:
        size = c_size_t(ctypes.sizeof(value))
        call(_GET_DEVICE_INFO, c_int, device, c_uint(what), size, ref(value), c_void_p())
        return value

    for device in map(c_void_p, devices[: count.value]):
        if read(device, _DEVICE_UUID, ctypes.create_string_buffer(16)).raw == uuid:
            return device
        major = read(device, _CAPABILITY_MAJOR, c_uint())
        minor = read(device, _CAPABILITY_MINOR, c_uint())
        if major.value * 10 + minor.value == capability:
            alike.append(device)
    if not alike:
        raise ShutOutError("NVIDIA's OpenCL does not list this GPU, so only CUDA C compiles for it")
    return alike[0]


def choose_nvrtc(
    names: list[str], cuda: tuple[int, int], capability: int
) -> tuple[tuple[int, int], int, ctypes.CDLL]:
    """Return the release of an NVRTC, the architecture to compile for, and the library.

    It is the first NVRTC that knows the GPU and is no newer than the driver's release `cuda`, or
    else the oldest one that knows the GPU.
    """
    newer, release = [], (0, 0)
    for library in load_each(names, "nvrtcGetSupportedArchs"):
        major, minor, count = c_int(), c_int(), c_int()
        library.nvrtcVersion(byref(major), byref(minor))
        library.nvrtcGetNumSupportedArchs(byref(count))
        library.nvrtcGetSupportedArchs(known := (c_int * count.value)())
        release = major.value, minor.value
        if architecture := max((each for each in known if each <= capability), default=0):
            if release <= cuda:
                return release, architecture, library
            newer.append((release, architecture, library))
    if not newer:
        raise OSError(
            f"NVRTC {release[0]}.{release[1]} no longer compiles for compute capability "
            f"{capability // 10}.{capability % 10}"
        )
    return min(newer, key=lambda each: each[0])


def for_older_driver(text: bytes, cuda: tuple[int, int]) -> bytes:
    """Label PTX with the latest version that the driver for this release of CUDA knows.

    A driver refuses PTX of a later version than its own, even if it knows every instruction.
    """
    major, minor = cuda
    # CUDA 12.x has PTX 8.x, except that CUDA 12.6 brought no new version.
    known = major - 4, minor - (major == 12 and minor > 5)
    return re.sub(rb"(?m)^\.version \d+\.\d+", b".version %d.%d" % known, text, count=1)


def nvrtc(request: dict[str, Any]) -> Outcome:
    """Compile CUDA C to PTX."""
    cuda, program = tuple(request["cuda"]), c_void_p()
    release, architecture, library = choose_nvrtc(
        request["libraries"], cuda, int(request["target"])
    )
    source = request["source"].encode()
    if library.nvrtcCreateProgram(byref(program), source, b"source.cu", 0, None, None):
        raise OSError("NVRTC cannot create a program")
    options = [f"--gpu-architecture=compute_{architecture}", *request["options"]]
    pointers = (c_char_p * len(options))(*map(os.fsencode, options))
    failed = library.nvrtcCompileProgram(program, len(options), pointers)

    def fetch(what: str) -> bytes:
        size = c_size_t()
        getattr(library, f"nvrtcGet{what}Size")(program, byref(size))
        text = ctypes.create_string_buffer(size.value + 1)
        getattr(library, f"nvrtcGet{what}")(program, text)
        return text.value

    log = fetch("ProgramLog")
    if failed or release <= cuda:
        return None if failed else fetch("PTX"), log
    advice = (
        f"NVRTC {release[0]}.{release[1]} is newer than the driver, which is for CUDA "
        f"{cuda[0]}.{cuda[1]}. If the driver refuses the program, {request['hint']}."
    )
    return for_older_driver(fetch("PTX"), cuda), log + advice.encode()


def run(request: dict[str, Any]) -> tuple[int, bytes, bytes]:
    """Return the exit status, the standard output and the log for a request."""
    compilers = {"opencl-clang": opencl_clang, "nvidia-opencl": nvidia_opencl, "nvrtc": nvrtc}
    try:
        binary, log = compilers[request["compiler"]](request)
    except OSError as error:
        return UNAVAILABLE, b"", os.fsencode(str(error))
    except ShutOutError as error:
        return SHUT_OUT, b"", str(error).encode()
    except LinkError as error:
        return UNLINKED, json.dumps(error.args[1]).encode(), error.args[0].encode()
    return REJECTED if binary is None else 0, binary or b"", log


def main() -> int:
    with os.fdopen(os.dup(1), "wb") as real_stdout:
        os.dup2(2, 1)  # Compilers print to standard output too, which would spoil the binary.
        status, output, log = run(json.loads(sys.stdin.buffer.read()))
        real_stdout.write(output)
    sys.stderr.buffer.write(log)
    return status


if __name__ == "__main__":
    sys.exit(main())
