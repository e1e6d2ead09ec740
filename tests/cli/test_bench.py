"""The benchmark runs and reports. No figure of it is asserted here."""

import json
from types import SimpleNamespace

import pytest
from support import run_python

import aioze
from aioze._bench import jobs, report, targets
from aioze._bench.arena import Arena
from aioze._bench.contender import OPENCL, Aioze
from aioze._bench.launches import tasks
from aioze._bench.run import JOBS, WORKLOADS
from aioze._bench.scores import Goal, score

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
    table = report.table(run)
    assert table.index("gather of eight") < table.index("C floor")
    assert {job["workload"].split("-")[0] for job in run["jobs"]} == {n.split("-")[0] for n in JOBS}
    assert all(job["aioze"] is not None and job["met"] is None for job in run["jobs"])


def test_peers_join_the_table():
    table = bench("--peers", "--only", "round-trip", "numpy").stdout
    on_gpu = aioze.devices()[0].id.startswith("cuda")
    assert ("CuPy, host callback" if on_gpu else "PyOpenCL, event callback") in table


def test_the_peer_runs_every_whole_job():
    run = json.loads(bench("--peers", "--json", "--only", *JOBS).stdout)
    assert not [row for row in run["results"] if "error" in row]
    alone = [job["workload"] for job in run["jobs"] if job["peer"] is None]
    assert alone == ["pending", "waiting-idle"]

    def contenders(workload):
        return {row["contender"] for row in run["results"] if row["workload"] == workload}

    assert all(name == "aioze" or "poll" in name for name in contenders("busy-loop"))
    assert not [name for name in contenders("busy-caller") if "blocking" in name]
    assert [name for name in contenders("gather") if "blocking" in name]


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
async def test_a_wrong_result_stops_the_workload(device):
    module = await device.compile(OPENCL.replace("x[0] += 1", "x[0] += 2"))
    with pytest.raises(aioze.Error, match="wrong result"):
        await tasks(Arena(Aioze(device, module), "asyncio", quick=True))


@pytest.mark.asyncio
@pytest.mark.parametrize("name", [name for name in JOBS if name not in ("copy", "bulk")])
async def test_a_wrong_result_leaves_a_job_without_a_figure(device, name):
    module = await device.compile(OPENCL.replace("+= 1", "+= 2").replace("*= 2", "*= 3"))
    arena = Arena(Aioze(device, module), "asyncio", quick=True)
    await JOBS[name](arena)
    assert arena.scores[0]["aioze"] is None
    assert "wrong result" in arena.scores[0]["errors"][0]


@pytest.mark.asyncio
async def test_a_peer_that_fails_costs_only_its_own_row(device):
    class Idle(Aioze):
        name, role = "idle", "peer"

        def upload(self, buffer, array, pinned):
            return self.empty()

    class Broken(Aioze):
        name, role = "broken", "peer"

        async def zeros(self, nbytes):
            raise MemoryError("no room")

    module = await device.compile(OPENCL)
    arena = Arena(Aioze(device, module), "asyncio", quick=True)
    arena.job_contenders += Idle(device, module), Broken(device, module)
    await jobs.copy(arena)
    for line in arena.scores:
        assert line["aioze"] > 0 and line["peer"] is None
        assert line["errors"][0] == "broken: MemoryError: no room"
        assert line["errors"][1].startswith("idle: Error: the benchmark got a wrong result")


def test_a_workload_that_fails_is_reported_and_the_rest_run():
    script = """if True:
    import sys
    from aioze._bench import run
    from aioze._cli import main

    run.WORKLOADS["gather"] = run.WORKLOADS["graph"] = lambda arena: 1 / 0
    sys.argv[1:] = "bench --quick --only gather graph request".split()
    sys.exit(main())
    """
    done = run_python("-c", script)
    assert done.returncode == 1, done.stderr
    assert done.stdout.count("FAILED: ZeroDivisionError") == 2
    assert "one request of 4 KiB" in done.stdout


def test_a_job_is_judged_against_the_fastest_form():
    arena = SimpleNamespace(quick=False, scores=[])
    times = {"aioze": 12, "floor": 9, "peer": 30, "blocking": 10}
    rows = [
        {"workload": "job", "title": "", "contender": role, "role": role, "median": time}
        for role, time in times.items()
    ]
    score(arena, rows, Goal("time", 1.25))
    score(arena, rows, Goal("rate", 1.5))
    score(arena, rows, Goal("rate", 0.7), against="floor")
    score(arena, rows[:1], Goal("time", 1))
    assert [(line["against_name"], line["ratio"], line["met"]) for line in arena.scores] == [
        ("blocking", 1.2, True),
        ("blocking", pytest.approx(10 / 12), False),
        ("floor", 0.75, True),
        (None, None, None),
    ]


def test_references_count_for_a_rate_and_not_for_a_latency():
    times = {"aioze": 10, "floor": 5, "peer": 30, "spinning": 8, "blocking": 6}
    rows = [
        {"workload": workload, "role": role, "median": time, "p99": time}
        for workload in ("round-trip", "tasks")
        for role, time in times.items()
    ]
    verdicts = targets.judge(rows, aioze.devices("cpu")[0])
    assert [(each["value"], each["met"]) for each in verdicts] == [(3, True), (0.8, False)]
