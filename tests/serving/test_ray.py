"""Runs ray_scenarios.py, on one cluster, in a namespace that has only loopback."""

import importlib.util
import shutil
import subprocess
import sys
from unittest import mock

import pytest
from support import ROOT, require, run_script

with mock.patch.object(sys, "path", [str(ROOT / "benchmarks"), *sys.path]):
    from ray_cluster import UNSHARE

pytestmark = pytest.mark.once


@pytest.mark.cpu_driver
@pytest.mark.timeout(620)
def test_on_a_cluster_of_two_nodes(tmp_path):
    require(importlib.util.find_spec("ray"), "the extra [ray]")
    allowed = shutil.which("unshare") and not subprocess.run([*UNSHARE, "true"]).returncode
    require(allowed, "unshare, and the right to make namespaces")
    command = [*UNSHARE, sys.executable, "-m", "pytest", ROOT / "tests" / "ray_scenarios.py", "-x"]
    command += ["-p", "no:cacheprovider", "--basetemp", tmp_path, "--timeout", "240"]
    # However this ends, `unshare` is gone afterwards, and with it every process of the cluster.
    done = subprocess.run(command, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr


def test_only_its_own_module_needs_ray():
    said = run_script("""
        sys.modules["ray"] = None
        import aioze.serving
        try:
            import aioze.serving.ray
        except ImportError as error:
            print(*error.__notes__)
    """)
    assert "aioze[ray]" in said
