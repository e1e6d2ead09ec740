"""The benchmark runs and reports. No figure of it is asserted here."""

import json

import pytest
from support import run_python

import aioze
from aioze._bench import report, targets
from aioze._bench.arena import Arena
from aioze._bench.contender import OPENCL, Aioze
from aioze._bench.launches import tasks
from aioze._bench.run import WORKLOADS

pytestmark = pytest.mark.once


def bench(*options):
    done = run_python("-m", "aioze", "bench", "--quick", *options)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize("loop", ["asyncio", "uvloop", "trio"])
def test_every_workload_runs_on_every_loop(loop):
    names = [name for name in WORKLOADS if loop == "asyncio" or name != "import"]
    done = bench("--json", "--loop", loop, "--only", *names)
    run = json.loads(done.stdout)
    assert run["loop"] == loop
    measured = {row["workload"] for row in run["results"]}
    assert all(any(key.startswith(name) for key in measured) for name in names)
    assert all(row["median"] <= row["p99"] <= row["max"] for row in run["results"])
    assert f"/{len(names)} round-trip" in done.stderr
    assert "C floor" in report.table(run)


def test_peers_join_the_table():
    table = bench("--peers", "--only", "round-trip", "numpy").stdout
    on_gpu = aioze.devices()[0].id.startswith("cuda")
    assert ("CuPy, host callback" if on_gpu else "PyOpenCL, event callback") in table


def test_bad_options_are_explained():
    for options, text in [
        (["--device", "tpu"], "no device matches 'tpu'"),
        (["--only", "nothing"], "invalid choice"),
        (["--peers", "--loop", "trio"], "only under asyncio"),
    ]:
        done = run_python("-m", "aioze", "bench", *options)
        assert done.returncode
        assert text in done.stderr
        assert "Traceback" not in done.stderr


@pytest.mark.asyncio
async def test_a_wrong_result_stops_the_run(device):
    module = await device.compile(OPENCL.replace("x[0] += 1", "x[0] += 2"))
    with pytest.raises(aioze.Error, match="wrong result"):
        await tasks(Arena(Aioze(device, module), None, "asyncio", quick=True))


def test_references_count_for_a_rate_and_not_for_a_latency():
    times = {"aioze": 10, "floor": 5, "peer": 30, "spinning": 8, "blocking": 6}
    rows = [
        {"workload": workload, "role": role, "median": time, "p99": time}
        for workload in ("round-trip", "tasks")
        for role, time in times.items()
    ]
    verdicts = targets.judge(rows, aioze.devices("cpu")[0])
    assert [(each["value"], each["met"]) for each in verdicts] == [(3, True), (0.8, False)]
