"""Runs dispatcher_alone.c under ThreadSanitizer, and shows that it catches a planted bug."""

import os
import re
import shlex
import shutil
import subprocess

import pytest
from support import ROOT, require

pytestmark = [pytest.mark.once, pytest.mark.unsanitized]

NATIVE = ROOT / "aioze" / "_native"
SEEDS = 2000 if os.environ.get("AIOZE_TEST_FULL") else 25


def build_and_run(folder, native, seeds):
    compiler = shlex.split(os.environ.get("CC", "cc"))
    runtime = subprocess.check_output([*compiler, "-print-file-name=libtsan.so"], text=True)
    require(os.sep in runtime, "ThreadSanitizer")
    sources = [ROOT / "tests" / "dispatcher_alone.c", *native.glob("host/*.c")]
    flags = ["-std=gnu11", "-D_GNU_SOURCE", "-g1", "-Wall", "-Wextra", "-Werror", f"-I{native}"]
    program = folder / "alone"
    subprocess.run([*compiler, *flags, "-fsanitize=thread", *sources, "-o", program], check=True)
    # Older ThreadSanitizers cannot cope with the wide address randomization of newer kernels.
    command = ["setarch", "-R", program, "0", str(seeds)]
    environment = os.environ | {"TSAN_OPTIONS": "halt_on_error=1"}
    return subprocess.run(command, capture_output=True, text=True, env=environment)


@pytest.mark.timeout(30 + SEEDS * 3)
def test_seeded_schedules(tmp_path):
    done = build_and_run(tmp_path, NATIVE, SEEDS)
    assert (done.returncode, done.stderr) == (0, "")
    succeeded, failed, returned = map(int, re.findall(r"\d+", done.stdout))
    assert succeeded > 100 * SEEDS and failed > 0 and returned > 0


def test_following_a_step_on_another_lane_is_caught(tmp_path):
    native = shutil.copytree(NATIVE, tmp_path / "native", ignore=shutil.ignore_patterns("*.so"))
    steps, check = native / "host" / "steps.c", "earlier->lane != lane"
    assert check in steps.read_text()
    steps.write_text(steps.read_text().replace(check, "false"))
    done = build_and_run(tmp_path, native, 200)
    assert done.returncode != 0
    assert re.search(r"data race|seed \d+, line", done.stderr)
