"""Intel's offline compiler makes machine code of every kernel that we ship, for real GPUs."""

import ast
import re
import runpy
import shutil
import subprocess

import pytest
from support import ROOT, require

from aioze._bench.contender import OPENCL
from aioze._programs import headers

pytestmark = [pytest.mark.once, pytest.mark.cpu_driver]

# A laptop's GPU, an Arc card and a data center's. Only the last has `double`.
TARGETS = ["tgllp", "dg2", "pvc"]
FOLDERS = "aioze", "benchmarks", "docs", "examples"
KERNEL = re.compile(r"\bkernel\s+(?:__attribute__\(\(.*?\)\)\s+)*void\s+(\w+)(?=\s*\()")


def shipped(pattern):
    return sorted(path for folder in FOLDERS for path in (ROOT / folder).rglob(pattern))


def snippets():
    """The strings with kernels in Python files, and in the code of the docs."""
    codes = [path.read_text() for path in shipped("*.py")]
    for page in [ROOT / "README.md", *shipped("*.md")]:
        codes += re.findall(r"^```python\n(.*?)^```", page.read_text(), re.M | re.S)
    nodes = (node for code in codes if KERNEL.search(code) for node in ast.walk(ast.parse(code)))
    strings = (str(node.value) for node in nodes if isinstance(node, ast.Constant))
    return list(dict.fromkeys([OPENCL, *filter(KERNEL.search, strings)]))


def as_one(sources):
    """Join the sources, since starting the compiler costs more than a small kernel does."""
    renamed = (KERNEL.sub(rf"\g<0>_{at}", source) for at, source in enumerate(sources))
    return "\n".join(renamed)


def files():
    """The text of each shipped file of OpenCL C, with the options that it is built with."""
    search = runpy.run_path(ROOT / "examples/search_service/embeddings.py")["OPTIONS"]
    options = {"photo_filters.cl": [["-DPIXEL=uchar"], ["-DPIXEL=ushort"]], "kernels.cl": [search]}
    return [
        (path.read_text(), each)
        for path in shipped("*.cl")
        if path.name != "images.cl"  # It is a header, which test_intel_images.py builds.
        for each in options.get(path.name, [[]])
    ]


def build(source, options, target, folder):
    """Return the binary's file, or raise with the compiler's log."""
    require(shutil.which("ocloc"), "Intel's offline compiler (intel-opencl-icd)")
    (folder / "source.cl").write_text(source)
    command = ["ocloc", "compile", "-file", "source.cl", "-device", target, "-output_no_suffix"]
    command += ["-options", " ".join(["-cl-std=CL2.0", f"-I{headers.FOLDER}", *options])]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return next(each for each in map(folder.joinpath, ["source", "source.bin"]) if each.exists())


@pytest.mark.parametrize("target", TARGETS)
def test_shipped_kernels(target, tmp_path):
    small = [each for each in snippets() if target == "pvc" or "double" not in each]
    count = 0
    for source, options in [(as_one(small), []), *files()]:
        binary = build(source, options, target, tmp_path).read_bytes()
        names = KERNEL.findall(source)
        assert names and [name for name in names if name.encode() not in binary] == []
        count += len(names)
    assert count > 25


def test_ocloc_refuses_what_its_target_lacks(tmp_path):
    with pytest.raises(AssertionError, match=r"[dD]ouble"):
        build("kernel void k(global double *x) { x[0] /= 3; }", [], "dg2", tmp_path)
