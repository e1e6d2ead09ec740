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
import sys
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_uint64, c_void_p
from typing import Any

REJECTED, UNAVAILABLE, UNLINKED = 3, 4, 5


class LinkError(Exception):
    """Its arguments are the log, and the PTX of each part or else the log of its own build."""


def load(*names: str) -> ctypes.CDLL:
    reasons = []
    for name in names:
        try:
            return ctypes.CDLL(name)
        except OSError as error:
            reasons.append(str(error))
    raise OSError(reasons[0])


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
    library, result = load(*request["libraries"]), c_void_p()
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
    library, null = load(*request["libraries"]), c_void_p()
    library.clGetExtensionFunctionAddress.restype = c_void_p
    address = library.clGetExtensionFunctionAddress(b"clIcdGetPlatformIDsKHR")
    platform, error = c_void_p(), c_int()
    if not address or ctypes.CFUNCTYPE(c_int, c_uint, c_void_p, c_void_p)(address)(
        1, byref(platform), None
    ):
        raise OSError("NVIDIA's OpenCL offers no platform")
    call = methods(platform)
    device = nvidia_device(call, platform, int(request["target"]))
    context = c_void_p(call(4, c_void_p, null, c_uint(1), ref(device), null, null, ref(error)))
    if not context:
        raise OSError(f"NVIDIA's OpenCL cannot create a context (error {error.value})")
    return build_opencl(call, context, device, request)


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
        log = log_of(program, failed)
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
        for program, (_, options) in zip(programs, units, strict=True):
            flags = c_char_p(command_line(options))
            if failed := call(98, c_int, program, one, ref(device), flags, c_uint(), *[null] * 4):
                return None, log_of(program, failed)
        if request["check_only"]:
            return b"", b""
        inputs = (c_void_p * len(units))(*programs)
        arguments = context, one, ref(device), null, c_uint(len(units)), ref(inputs), null, null
        linked = c_void_p(call(99, c_void_p, *arguments, ref(error)))
        if error:
            log = log_of(linked, error.value).decode(errors="replace")
            raise LinkError(log, list(map(evidence, programs, units)))
        return text_of(linked), b""

    if "units" in request:
        return link(request["units"])
    return build(request["source"], request["options"])


def nvidia_device(call: Callable[..., Any], platform: c_void_p, capability: int) -> c_void_p:
    devices, count = (c_void_p * 64)(), c_uint()
    call(2, c_int, platform, c_uint64(4), c_uint(len(devices)), ref(devices), ref(count))
    for device in map(c_void_p, devices[: count.value]):
        major, minor = c_uint(), c_uint()
        call(3, c_int, device, c_uint(0x4000), c_size_t(4), ref(major), c_void_p())
        call(3, c_int, device, c_uint(0x4001), c_size_t(4), ref(minor), c_void_p())
        if major.value * 10 + minor.value == capability:
            return device
    raise OSError("NVIDIA's OpenCL does not list this GPU")


def nvrtc(request: dict[str, Any]) -> tuple[bytes | None, bytes]:
    library, program = load(*request["libraries"]), c_void_p()
    source = request["source"].encode()
    if library.nvrtcCreateProgram(byref(program), source, b"source.cu", 0, None, None):
        raise OSError("NVRTC cannot create a program")
    options = [f"--gpu-architecture=compute_{request['target']}", *request["options"]]
    pointers = (c_char_p * len(options))(*map(os.fsencode, options))
    failed = library.nvrtcCompileProgram(program, len(options), pointers)

    def fetch(what: str) -> bytes:
        size = c_size_t()
        getattr(library, f"nvrtcGet{what}Size")(program, byref(size))
        text = ctypes.create_string_buffer(size.value + 1)
        getattr(library, f"nvrtcGet{what}")(program, text)
        return text.value

    return None if failed else fetch("PTX"), fetch("ProgramLog")


def run(request: dict[str, Any]) -> tuple[int, bytes, bytes]:
    compilers = {"opencl-clang": opencl_clang, "nvidia-opencl": nvidia_opencl, "nvrtc": nvrtc}
    try:
        binary, log = compilers[request["compiler"]](request)
    except OSError as error:
        return UNAVAILABLE, b"", os.fsencode(str(error))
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
