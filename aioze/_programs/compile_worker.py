"""Runs one compiler library, as a script in a process of its own.

A compiler is hundreds of megabytes of LLVM that can crash, or clash with another LLVM in the
application, and NVIDIA's brings a GPU context along. None of that outlives this process.

Standard input is a JSON request. The program goes to standard output, and messages to standard
error, so that no folder need be writable. It imports nothing from aioze, so that it starts in
milliseconds.
"""

import ctypes
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

REJECTED, UNAVAILABLE, UNLINKED, SHUT_OUT = 3, 4, 5, 6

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
    """The compiler is installed, and the GPU does not let it in."""


class LinkError(Exception):
    """A link has failed. The arguments are the log, and for each part its PTX or else the log of
    its own build."""


def load_each(names: list[str], function: str) -> Iterator[ctypes.CDLL]:
    """The libraries that have this function. It raises if there is none."""
    reasons = []
    for name in names:
        try:
            library = ctypes.CDLL(name)
            getattr(library, function)
        except (OSError, AttributeError) as error:
            reasons.append((str(error).startswith(f"{name}: cannot open"), str(error)))
        else:
            yield library
    if len(reasons) == len(
        names
    ):  # One that is there and broken says more than one that is absent.
        raise OSError(min(reasons, key=lambda reason: reason[0])[1])


def methods(handle: c_void_p) -> Callable[..., Any]:
    """Call through the table of functions that an object's first word points to."""
    table = ctypes.cast(handle, ctypes.POINTER(ctypes.POINTER(c_void_p)))[0]
    return lambda slot, result, *args: ctypes.CFUNCTYPE(result, *map(type, args))(table[slot])(
        *args
    )


def ref(value: Any) -> c_void_p:
    return c_void_p(ctypes.addressof(value))


def command_line(options: list[str]) -> bytes:
    return os.fsencode(" ".join(f'"{each}"' if " " in each else each for each in options))


def opencl_clang(request: dict[str, Any]) -> tuple[bytes | None, bytes]:
    library, result = next(load_each(request["libraries"], "CheckCompileOptions")), c_void_p()
    source, options = request["source"].encode(), command_line(request["options"])
    extra, unknown = request["target"].encode(), ctypes.create_string_buffer(1024)
    # The compiler itself passes over an option that it does not know.
    if not library.CheckCompileOptions(options, unknown, c_size_t(len(unknown) - 1)) & 0xFF:
        return None, b"unknown options: " + unknown.value
    failed = library.Compile(
        source, None, 0, None, None, c_size_t(0), options, extra, b"300", byref(result)
    )
    if not result:
        return None, f"the compiler failed with error {failed}".encode()
    call = methods(result)
    binary = ctypes.string_at(call(1, c_void_p, result), call(0, c_size_t, result))
    return None if failed or not binary else binary, call(4, c_char_p, result) or b""


def nvidia_opencl(request: dict[str, Any]) -> tuple[bytes | None, bytes]:
    library = next(load_each(request["libraries"], "clGetExtensionFunctionAddress"))
    null = c_void_p()
    library.clGetExtensionFunctionAddress.restype = c_void_p
    address = library.clGetExtensionFunctionAddress(b"clIcdGetPlatformIDsKHR")
    platform, error = c_void_p(), c_int()
    if not address or ctypes.CFUNCTYPE(c_int, c_uint, c_void_p, c_void_p)(address)(
        1, byref(platform), None
    ):
        raise OSError("NVIDIA's OpenCL offers no platform")
    call = methods(platform)
    device = nvidia_device(call, platform, bytes.fromhex(request["uuid"]), int(request["target"]))
    context = c_void_p(call(4, c_void_p, null, c_uint(1), ref(device), null, null, ref(error)))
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
    """The options to try a link with, in turn. A link makes the machine code of all its parts, so
    it may relax only what each of them does, and must round well if any of them does."""
    shared = [each for each in _LINK_OPTIONS if all(each in options for _, options in units)]
    exact = [_ROUNDING] * any(_ROUNDING in options for _, options in units)
    # OpenCL does not promise that a linker takes the second kind.
    return [[*shared, *exact]] * bool(exact) + [shared] * bool(shared) + [[]]


def renumber(log: bytes, source: str) -> bytes:
    """NVIDIA's compiler ignores the `#line` that ends what aioze has put before a source."""
    before, directive, _ = f"\n{source}".partition("\n#line 1\n")
    added = before.count("\n") + 1 if directive else 0

    def place(match: re.Match[bytes]) -> bytes:
        line = int(match[1])
        return b"<kernel>:%d" % (line - added) if line > added else b"<aioze>:%d" % line

    return re.sub(rb"<kernel>:(\d+)", place, log)


def build_opencl(
    call: Callable[..., Any], context: c_void_p, device: c_void_p, request: dict[str, Any]
) -> tuple[bytes | None, bytes]:
    null, one, error = c_void_p(), c_uint(1), c_int()

    def create(text: str) -> c_void_p:
        source = c_char_p(text.encode())
        return c_void_p(call(26, c_void_p, context, one, ref(source), null, ref(error)))

    def log_of(program: c_void_p, failed: int) -> bytes:
        size = c_size_t()
        if program:
            call(33, c_int, program, device, c_uint(0x1183), c_size_t(0), null, ref(size))
        log = ctypes.create_string_buffer(size.value + 1)
        if size:
            call(33, c_int, program, device, c_uint(0x1183), size, ref(log), null)
        return log.value or f"the compiler failed with error {failed}".encode() * bool(failed)

    def text_of(program: c_void_p) -> bytes:
        size = c_size_t()
        call(32, c_int, program, c_uint(0x1165), c_size_t(8), ref(size), null)
        text = ctypes.create_string_buffer(size.value + 1)
        pointer = ref(text)
        call(32, c_int, program, c_uint(0x1166), c_size_t(8), ref(pointer), null)
        return text.value

    def build(source: str, options: list[str]) -> tuple[bytes | None, bytes]:
        program, flags = create(source), c_char_p(command_line(options))
        failed = call(30, c_int, program, one, ref(device), flags, null, null)
        log = renumber(log_of(program, failed), source)
        if failed and b"ptxas" in log and "-cl-kernel-arg-info" in options:
            # A macro made a kernel without parameters, whose description ptxas cannot parse.
            return build(source, [each for each in options if each != "-cl-kernel-arg-info"])
        return None if failed else text_of(program), log

    def evidence(program: c_void_p, unit: tuple[str, list[str]]) -> str:
        text = text_of(program)
        if b".version" not in text:
            alone, log = build(*unit)
            text = alone or log
        return text.decode(errors="replace")

    def link(units: list[tuple[str, list[str]]]) -> tuple[bytes | None, bytes]:
        programs = [create(source) for source, _ in units]
        for program, (source, options) in zip(programs, units, strict=True):
            flags = c_char_p(command_line(options))
            if failed := call(98, c_int, program, one, ref(device), flags, c_uint(), *[null] * 4):
                return None, renumber(log_of(program, failed), source)
        logs = zip(programs, units, strict=True)
        warnings = b"".join(renumber(log_of(program, 0), unit[0]) for program, unit in logs)
        if request["check_only"]:
            return b"", warnings
        inputs = (c_void_p * len(units))(*programs)
        for options in link_options(units):
            flags = c_char_p(command_line(options) or None)
            arguments = (
                context,
                one,
                ref(device),
                flags,
                c_uint(len(units)),
                ref(inputs),
                null,
                null,
            )
            linked = c_void_p(call(99, c_void_p, *arguments, ref(error)))
            if not error:
                return text_of(linked), warnings
        log = log_of(linked, error.value).decode(errors="replace")
        raise LinkError(log, list(map(evidence, programs, units)))

    if "units" in request:
        return link(request["units"])
    return build(request["source"], request["options"])


def nvidia_device(
    call: Callable[..., Any], platform: c_void_p, uuid: bytes, capability: int
) -> c_void_p:
    """The GPU itself, since another may be someone else's. A part of a GPU has no UUID in OpenCL,
    so failing that it is any GPU of the same kind."""
    devices, count, alike = (c_void_p * 64)(), c_uint(), []
    call(2, c_int, platform, c_uint64(4), c_uint(len(devices)), ref(devices), ref(count))

    def read(device: c_void_p, what: int, value: Any) -> Any:
        call(3, c_int, device, c_uint(what), c_size_t(ctypes.sizeof(value)), ref(value), c_void_p())
        return value

    for device in map(c_void_p, devices[: count.value]):
        if read(device, _DEVICE_UUID, ctypes.create_string_buffer(16)).raw == uuid:
            return device
        major, minor = (read(device, x, c_uint()) for x in (_CAPABILITY_MAJOR, _CAPABILITY_MINOR))
        if major.value * 10 + minor.value == capability:
            alike.append(device)
    if not alike:
        raise ShutOutError("NVIDIA's OpenCL does not list this GPU, so only CUDA C compiles for it")
    return alike[0]


def choose_nvrtc(
    names: list[str], cuda: tuple[int, int], capability: int
) -> tuple[tuple[int, int], int, ctypes.CDLL]:
    """The release, the architecture to compile for, and the library. It is the first that knows the
    GPU and is no newer than the driver, or else the oldest that knows the GPU."""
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
    """A driver refuses PTX of a later version than its own, even if it knows every instruction."""
    major, minor = cuda
    known = major - 4, minor - (major == 12 and minor > 5)  # CUDA 12.6 brought no new PTX.
    return re.sub(rb"(?m)^\.version \d+\.\d+", b".version %d.%d" % known, text, count=1)


def nvrtc(request: dict[str, Any]) -> tuple[bytes | None, bytes]:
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
    with os.fdopen(os.dup(1), "wb") as program:
        os.dup2(2, 1)  # Compilers print to both.
        status, output, log = run(json.loads(sys.stdin.buffer.read()))
        program.write(output)
    sys.stderr.buffer.write(log)
    return status


if __name__ == "__main__":
    sys.exit(main())
