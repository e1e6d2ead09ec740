"""Source to SPIR-V or PTX, by whichever installed compiler suits the device."""

import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from .._errors import BuildError, UnsupportedError
from .._ze.hardware import Hardware
from . import cache, compile_worker, link_faults, ptx, toolchain, trial
from .program import Source

Process: TypeAlias = subprocess.CompletedProcess[bytes]

_INTEL = 0x8086
# Intel's GPU compiler depends on this library, so every installation of the driver has one.
_OPENCL_CLANG = (
    "libopencl-clang2.so.16",
    "libopencl-clang2.so.15",
    *(f"libopencl-clang.so.{version}" for version in range(21, 10, -1)),
)


def _with_standard(options: Sequence[str]) -> list[str]:
    chosen = any(each.startswith("-cl-std=") for each in options)
    return [*options] if chosen else [*options, "-cl-std=CL2.0"]


@dataclass(frozen=True)
class Compiler:
    name: str
    libraries: tuple[str, ...]
    target: str
    hint: str
    """What to install if it is missing."""

    def compile(self, source: str, options: list[str]) -> bytes:
        if self.name != "nvrtc":
            options = _with_standard(options)
        if self.name == "nvidia-opencl":
            source = ptx.add_placeholders(source)
        # ocloc is only a front for its library.
        helper = "libocloc.so" if self.name == "ocloc" else compile_worker.__file__
        identity = f"{self.name} {self.target} {toolchain.fingerprint((*self.libraries, helper))}"
        key = cache.key_for(identity, source, options)
        if not (key and (binary := cache.fetch(key))):
            if self.name == "ocloc":
                binary = self._run_ocloc(source, options)
            else:
                binary = self._output_of(self._run_worker(source=source, options=options))
            # If a header changed during the build, it is unknown which version went in.
            if key and key == cache.key_for(identity, source, options):
                cache.store(key, binary)
        trial.vouch(binary)
        return binary

    @property
    def links_sources(self) -> bool:
        """Whether it makes whole programs only, so that it must be given all sources together."""
        return self.name == "nvidia-opencl"

    def link(self, sources: Sequence[Source], check_only: bool = False) -> bytes:
        units = [(ptx.add_placeholders(text), _with_standard(flags)) for text, flags in sources]
        process = self._run_worker(units=units, check_only=check_only)
        if process.returncode == compile_worker.UNLINKED:
            reason = link_faults.explain([text for text, _ in sources], json.loads(process.stdout))
            log = process.stderr.decode(errors="replace")
            raise BuildError(reason or "the source does not link", log)
        return self._output_of(process)

    def _run(self, command: list[str], stdin: bytes) -> Process:
        try:
            return subprocess.run(command, input=stdin, capture_output=True)
        except OSError as error:
            raise UnsupportedError(f"cannot run {self.name} ({error}); {self.hint}") from None

    def _output_of(self, process: Process) -> bytes:
        log = process.stderr.decode(errors="replace")
        if process.returncode == compile_worker.UNAVAILABLE:
            raise UnsupportedError(f"{self.name} is unusable ({log.strip()}); {self.hint}")
        if process.returncode < 0:
            raise BuildError(f"{self.name} was killed by signal {-process.returncode}", log)
        if process.returncode:
            raise BuildError("the source does not compile", log)
        return process.stdout

    def _run_worker(self, **job: object) -> Process:
        request = {"compiler": self.name, "libraries": self.libraries, "target": self.target, **job}
        command = [sys.executable, "-I", "-S", compile_worker.__file__]
        return self._run(command, json.dumps(request).encode())

    def _run_ocloc(self, source: str, options: list[str]) -> bytes:
        with tempfile.TemporaryDirectory(prefix="aioze-") as folder:
            Path(folder, "source.cl").write_bytes(source.encode())
            command = [self.libraries[0], "compile", "-file", f"{folder}/source.cl"]
            command += ["-device", self.target, "-spv_only", "-output_no_suffix"]
            command += ["-out_dir", folder]
            command += ["-options", os.fsdecode(compile_worker.command_line(options))]
            process, output = self._run(command, b""), Path(folder, "source.spv")
            if not process.returncode and output.exists():
                return output.read_bytes()
        process.stderr = process.stdout + process.stderr
        if re.search(rb"^(Could not determine|Error: Cannot get HW Info)", process.stderr, re.M):
            raise UnsupportedError(f"ocloc does not know this GPU; {self.hint}")
        if process.returncode >= 0:  # Its statuses are not the worker's.
            process.returncode = compile_worker.REJECTED
        return self._output_of(process)


def for_opencl(hardware: Hardware) -> Iterator[Compiler]:
    """The compilers to try, in order."""
    if "AIOZE_native_ptx" in hardware.extensions:
        hint = "install the OpenCL part of NVIDIA's driver (libnvidia-opencl.so.1)"
        yield Compiler("nvidia-opencl", ("libnvidia-opencl.so.1",), str(hardware.device_id), hint)
    if hardware.spirv_version < (1, 0):
        return
    hint = "install Intel's ocloc (in intel-ocloc or intel-opencl-icd), or aioze's [cpu] extra"
    target = "-emit-spirv" + " -Dcl_khr_fp64=1" * hardware.has_fp64
    if hardware.vendor_id == _INTEL:
        if ocloc := shutil.which("ocloc"):
            yield Compiler("ocloc", (ocloc,), f"{hardware.device_id:#06x}", hint)
        yield Compiler("opencl-clang", _OPENCL_CLANG, target, hint)
    if wheel := toolchain.wheel_compiler():
        # Without this flag, its output uses extensions that only its own runtime knows.
        yield Compiler("opencl-clang", (wheel,), f"{target} --spirv-ext=-all", hint)


def for_cuda(hardware: Hardware) -> Compiler:
    if "AIOZE_native_ptx" not in hardware.extensions:
        raise UnsupportedError(f"CUDA C needs an NVIDIA GPU, which {hardware.name} is not")
    hint = "install the package nvidia-cuda-nvrtc, or the CUDA toolkit"
    return Compiler("nvrtc", toolchain.nvrtc_libraries(), str(hardware.device_id), hint)
