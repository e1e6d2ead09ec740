"""Compiles source to SPIR-V or PTX, with whichever installed compiler suits the device."""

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
from .._log import logger
from .._ze.hardware import INTEL, Hardware
from . import cache, compile_worker, declared, dialects, link_faults, ptx, toolchain, trial
from .blueprint import Source, Unit
from .options import with_standard
from .signature import Declared

Process: TypeAlias = subprocess.CompletedProcess[bytes]

# The first two bring along the release of opencl-clang that suits the installed driver.
_OPENCL_CLANG = (
    "libigdfcl.so.2",
    "libigdfcl.so.1",
    *(f"libopencl-clang{name}.so.{version}" for version in range(23, 10, -1) for name in ("2", "")),
)
_OCLOC_UNUSABLE = re.compile(
    r"^(?:Could not determine|Error: Cannot get HW Info|Error! .*\b(?:FCL|IGC)\b"
    r"|\S+: error while loading shared libraries).*",
    re.M,
)
_NOISE = re.compile(
    r"^(?:Build succeeded\.|Auto-detected target .*|\d+ warnings? generated\."
    r"|.*so overriding noinline attribute.*)$\n?",
    re.M,
)
# Without optimization, NVIDIA's compiler neither inlines nor defines a plain `inline` function.
_ALWAYS_INLINE = "-Dinline=__attribute__((always_inline))__inline__"


class MissingCompilerError(UnsupportedError):
    """A compiler is not installed, or lacks a part. The next compiler may still work."""


def _warnings(process: Process) -> str:
    return _NOISE.sub("", process.stderr.decode(errors="replace")).strip()


def _to_cache_entry(unit: Unit) -> bytes:
    return json.dumps([unit.log, dict(unit.types)]).encode() + b"\n" + unit.data


def _from_cache_entry(entry: bytes) -> Unit:
    head, _, data = entry.partition(b"\n")
    log, types = json.loads(head)
    return Unit(data, log=log, types={name: Declared(*fields) for name, fields in types.items()})


@dataclass(frozen=True)
class Compiler:
    """One compiler, set up for one kind of device. It always runs in a process of its own."""

    name: str
    """One of the compilers in `compile_worker.run`, or else ocloc."""
    libraries: tuple[str, ...]
    """The libraries to try, in order. For ocloc, the path of its executable."""
    target: str
    """The arguments of opencl-clang, the PCI id for ocloc, or NVIDIA's compute capability."""
    hint: str
    """What to install if the compiler is missing."""
    withheld: tuple[str, ...] = ()
    """The macros to undefine, because the compiler defines them for what the device lacks."""
    cuda: tuple[int, int] = (0, 0)
    """The release of CUDA that NVIDIA's driver is for."""
    uuid: str = ""
    """The GPU for NVIDIA's OpenCL to open. It does not affect the output, or the cache's key."""

    def compile(self, source: str, options: list[str]) -> bytes:
        return self.build(source, options).data

    def build(self, source: str, options: list[str]) -> Unit:
        """Compile one source, or fetch the result from the cache."""
        source, options = self._prepare(source, options)
        # ocloc is only a front for its library.
        helper = ("libocloc.so",) * (self.name == "ocloc")
        stamp = toolchain.fingerprint((*self.libraries, *helper, compile_worker.__file__))
        identity = f"{self.name} {self.target} {self.cuda} {stamp}"
        key = cache.key_for(identity, source, options)
        if key and (entry := cache.fetch(key)):
            unit = _from_cache_entry(entry)
        else:
            process = self._translate(source, options)
            types = {} if self.name == "nvrtc" else self._ask_types(process, [(source, options)])
            unit = Unit(process.stdout, log=_warnings(process), types=types)
            # If a header changed during the build, it is unknown which version went in.
            if key and key == cache.key_for(identity, source, options):
                cache.store(key, _to_cache_entry(unit))
        trial.vouch(unit.data)
        return unit

    @property
    def links_sources(self) -> bool:
        """Whether it cannot link its own output, and so must be given all sources together."""
        return self.name == "nvidia-opencl"

    def link(self, sources: Sequence[Source], check_only: bool = False) -> Unit:
        """Compile and link the sources, or with `check_only` just see that they compile."""
        parts = [self._prepare(text, flags) for text, flags in sources]
        process = self._run_worker(units=parts, check_only=check_only)
        if process.returncode == compile_worker.UNLINKED:
            reason = link_faults.explain([text for text, _ in sources], json.loads(process.stdout))
            log = process.stderr.decode(errors="replace")
            raise BuildError(reason or "the source does not link", log)
        prints = any("printf" in text for text, _ in parts)
        if process.returncode < 0 and not check_only and prints:
            raise BuildError(
                f"{self.name} was killed by signal {-process.returncode}; NVIDIA's OpenCL linker "
                "crashes on printf, so compile the sources as one module instead",
                process.stderr.decode(errors="replace"),
            )
        self._check(process)
        types = {} if check_only else self._ask_types(process, parts)
        return Unit(process.stdout, log=_warnings(process), types=types)

    def _prepare(self, source: str, options: Sequence[str]) -> tuple[str, list[str]]:
        """Return the source and the options, with the workarounds that this compiler needs."""
        if self.name == "nvrtc":
            return source, [*options]
        flags = with_standard(options)
        if self.name == "nvidia-opencl":
            unoptimized = "-cl-opt-disable" in flags
            return ptx.add_placeholders(source), [_ALWAYS_INLINE] * unoptimized + flags
        defined = {flag[2:].partition("=")[0] for flag in flags if flag.startswith("-D")}
        prelude = dialects.undefining(name for name in self.withheld if name not in defined)
        return prelude + source, flags

    def _ask_types(self, built: Process, parts: list[tuple[str, list[str]]]) -> dict[str, Declared]:
        """Learn the layouts of the parameters' typedefs and structs, by compiling with probes.

        The result is empty if the probes do not compile, as for a struct that is only declared.
        """
        if not (wanted := declared.types_to_probe(built.stdout)):
            return {}
        probes: list[list[tuple[int, str]]] = [[] for _ in parts]
        for number, (name, kernels) in enumerate(wanted.items()):
            users = [
                index
                for index, (text, _) in enumerate(parts)
                if len(parts) == 1 or any(re.search(rf"\b{each}\s*\(", text) for each in kernels)
            ]
            if len(users) == 1:  # Two sources may mean different types by one name.
                probes[users[0]].append((number, name))
        probed = [
            (
                text + declared.probes(names, self.links_sources),
                [flag for flag in flags if not flag.startswith("-Werror")],
            )
            for (text, flags), names in zip(parts, probes, strict=True)
        ]
        try:
            if len(probed) == 1:
                answer = self._translate(*probed[0])
            else:
                answer = self._check(self._run_worker(units=probed, check_only=False))
        except BuildError as error:
            logger().info("cannot learn what the types %s are: %s", ", ".join(wanted), error)
            return {}
        has_unions = any(
            re.search(r"\bunion\b", file)
            for text, flags in parts
            for file in (text, *(cache.included_files(text, flags) or {}).values())
        )
        return declared.read(answer.stdout, list(wanted), has_unions)

    def _translate(self, source: str, options: list[str]) -> Process:
        if self.name == "ocloc":
            return self._check(self._run_ocloc(source, options))
        return self._check(self._run_worker(source=source, options=options))

    def _run(self, command: list[str], stdin: bytes) -> Process:
        try:
            return subprocess.run(command, input=stdin, capture_output=True)
        except OSError as error:
            raise MissingCompilerError(f"cannot run {self.name} ({error})") from None

    def _check(self, process: Process) -> Process:
        """Raise the error that the process's exit status stands for, or return the process."""
        log = process.stderr.decode(errors="replace")
        if process.returncode == compile_worker.UNAVAILABLE:
            raise MissingCompilerError(f"{self.name} is unusable ({log.strip()})")
        if process.returncode == compile_worker.SHUT_OUT:
            raise UnsupportedError(log.strip())
        if process.returncode < 0:
            raise BuildError(f"{self.name} was killed by signal {-process.returncode}", log)
        if process.returncode:
            raise BuildError("the source does not compile", log)
        return process

    def _run_worker(self, **job: object) -> Process:
        request = {"compiler": self.name, "libraries": self.libraries, "target": self.target, **job}
        request |= {"cuda": self.cuda, "uuid": self.uuid, "hint": self.hint}
        command = [sys.executable, "-I", "-S", compile_worker.__file__]
        return self._run(command, json.dumps(request).encode())

    def _run_ocloc(self, source: str, options: list[str]) -> Process:
        """Run ocloc, and return its result as if `compile_worker` had given it."""
        with tempfile.TemporaryDirectory(prefix="aioze-") as folder:
            Path(folder, "source.cl").write_bytes(source.encode())
            command = [self.libraries[0], "compile", "-file", f"{folder}/source.cl"]
            command += ["-device", self.target, "-spv_only", "-output_no_suffix"]
            command += ["-out_dir", folder]
            command += ["-options", os.fsdecode(compile_worker.command_line(options))]
            process, output = self._run(command, b""), Path(folder, "source.spv")
            log = process.stdout + process.stderr
            if not process.returncode and output.exists():
                return subprocess.CompletedProcess(command, 0, output.read_bytes(), log)
        if reason := _OCLOC_UNUSABLE.search(log.decode(errors="replace")):
            raise MissingCompilerError(f"ocloc is unusable ({reason[0].strip()})")
        status = process.returncode if process.returncode < 0 else compile_worker.REJECTED
        return subprocess.CompletedProcess(command, status, b"", log)


def for_opencl(hardware: Hardware) -> Iterator[Compiler]:
    """Yield the compilers of OpenCL C to try for this device, best first."""
    if toolchain.PTX_EXTENSION in hardware.extensions:
        yield Compiler(
            "nvidia-opencl",
            ("libnvidia-opencl.so.1",),
            str(hardware.device_id),
            toolchain.nvidia_opencl_hint(),
            uuid=hardware.uuid.hex(),
        )
    if hardware.spirv_version < (1, 0):
        return
    on_cpu = toolchain.SOURCE_EXTENSION in hardware.extensions
    intel_gpu = hardware.vendor_id == INTEL and not on_cpu
    intel_cpu = on_cpu and "intelocl" in toolchain.chosen_runtime()
    hint = toolchain.INSTALL_INTEL if intel_gpu else "install aioze's [cpu] extra"
    if intel_gpu:
        if ocloc := shutil.which("ocloc"):
            chip = f"{hardware.device_id:#06x}"
            yield Compiler("ocloc", (ocloc,), chip, hint, dialects.withheld_from_ocloc(hardware))
        target, withheld = dialects.for_device(hardware, intel_gpu, intel_cpu, portable=False)
        yield Compiler("opencl-clang", _OPENCL_CLANG, target, hint, withheld)
    if wheel := toolchain.wheel_compiler():
        target, withheld = dialects.for_device(hardware, intel_gpu, intel_cpu, portable=True)
        yield Compiler("opencl-clang", (wheel,), target, hint, withheld)


def for_cuda(hardware: Hardware) -> Compiler:
    if toolchain.PTX_EXTENSION not in hardware.extensions:
        raise UnsupportedError(
            f"CUDA C needs an NVIDIA GPU, which {hardware.name} is not; use OpenCL C"
        )
    cuda, capability = hardware.driver_version[:2], hardware.device_id
    hint = toolchain.nvrtc_hint(cuda, capability)
    return Compiler("nvrtc", toolchain.nvrtc_libraries(), str(capability), hint, cuda=cuda)
