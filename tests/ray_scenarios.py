"""aioze on a real Ray cluster. test_ray.py runs these in a namespace; elsewhere they refuse to."""

import asyncio
import os
import re
import sys
import threading
from functools import partial
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
from support import ROOT, run_python

import aioze
from aioze.serving import pipeline

FOLDERS = [str(ROOT / name) for name in ("tests", "benchmarks", "examples/search_service")]
sys.path += FOLDERS

import ray_cluster  # noqa: E402

pytestmark = [pytest.mark.filterwarnings("ignore:::ray"), pytest.mark.asyncio]


@pytest.fixture(scope="module", autouse=True)
def cluster():
    """Ray reads its settings when it is imported, so the names that need it are bound here."""
    global ray, workloads, Actors, selector
    os.environ["PYTHONPATH"] = os.pathsep.join([str(ROOT), *FOLDERS])
    with ray_cluster.running(num_cpus=2, num_gpus=1) as cluster:
        import ray
        import ray_workloads as workloads

        from aioze.serving.ray import Actors, selector

        yield cluster


async def until(condition):
    """pytest's timeout bounds it. Starting a process can take long on a busy machine."""
    while not condition():
        await asyncio.sleep(0.02)


async def test_a_node_is_killed_and_every_item_is_answered_once(cluster, tmp_path):
    def items_that(verb):
        return sorted(int(path.name.split("-")[1]) for path in tmp_path.glob(f"{verb}-*"))

    async def consume():
        async with pipeline(actors, range(200), depth=8, ordered=False) as results:
            async for result in results:
                answers.append(result)

    node, answers = ray_cluster.add_node(cluster, num_gpus=1), []
    async with Actors(partial(workloads.squaring, tmp_path, node.node_id), 2) as actors:
        first = await asyncio.gather(actors(0), actors(1))
        assert {where for _, where, _ in first} == {node.node_id, cluster.head_node.node_id}
        consumer = asyncio.create_task(consume())
        await until(lambda: items_that("held"))  # The first eight go to each node in turn.
        await asyncio.to_thread(cluster.remove_node, node, allow_graceful=False)
        await consumer
        assert "1 of 2 ready" in repr(actors)
    assert sorted((item, squares) for item, _, squares in answers) == [
        (item, [n * n for n in range(item, item + 4)]) for item in range(200)
    ]
    rescuers = {where for item, where, _ in answers if item in items_that("held")}
    assert rescuers == {cluster.head_node.node_id}
    assert [item for item in items_that("ran") if item >= 4] == list(range(4, 200))


async def test_failures_cancellation_and_closing(tmp_path):
    async with Actors(partial(workloads.obeying, tmp_path), 1, num_gpus=0) as actors:
        pid, chosen = await actors(["describe"])
        assert chosen == "cpu"
        # The second is what Ray raises for a dead actor, but here it is the function's own.
        for kind in KeyError, ray.exceptions.ActorDiedError:
            with pytest.raises(kind, match="in fail") as caught:
                await actors(["fail", kind])
            assert caught.type is kind
        with pytest.raises(TypeError, match="serialize"):
            await actors(threading.Lock())
        async with pipeline(actors, [["wait", "left"]]):
            await until((tmp_path / "left").exists)
        await until((tmp_path / "left.cancelled").exists)
        assert (await actors(["describe"]))[0] == pid
        running = asyncio.create_task(actors(["wait", "running"]))
        await until((tmp_path / "running").exists)
    for call in running, actors(["describe"]):
        with pytest.raises(aioze.ClosedError):
            await call
    await until(lambda: not os.path.exists(f"/proc/{pid}"))  # noqa: PTH110


async def test_actors_are_replaced_until_none_can_start(tmp_path, caplog):
    async with Actors(partial(workloads.obeying, tmp_path), 1, retries=1) as actors:
        pid, chosen = await actors(["describe"])
        assert chosen in ("cuda", "intel")
        assert (await actors(["lose_the_device_once"]) == 7).sum() == 1 << 20
        assert (await actors(["describe"]))[0] != pid
        assert "replacing an actor" in caplog.text

        bystander = asyncio.create_task(actors(["wait", "beside"]))
        await until((tmp_path / "beside").exists)
        culprit = asyncio.create_task(actors(["crash"]))
        await until(lambda: (tmp_path / "beside").read_text() == "..")
        (tmp_path / "beside.go").touch()
        assert await bystander == "beside"
        with pytest.raises(aioze.DeviceLostError, match="an actor died"):
            await culprit

        await actors(["describe"])
        (tmp_path / "broken").touch()
        with pytest.raises(aioze.DeviceLostError, match="no actor is left") as caught:
            await actors(["crash"])
        assert isinstance(caught.value.__cause__, aioze.BuildError)


async def test_bad_setups_and_arguments(tmp_path, monkeypatch):
    (tmp_path / "broken").touch()
    setup = partial(workloads.obeying, tmp_path)
    with pytest.raises(aioze.BuildError) as caught:
        await Actors(setup, 2).__aenter__()  # The cluster has no room for the second.
    assert caught.value.log == "its log"
    for kind, cause, arguments, options in (
        (TypeError, "setup", (None, 1), {}),
        (ValueError, "count", (setup, 0), {}),
        (ValueError, "retries", (setup, 1), {"retries": -1}),
        (TypeError, "max_restarts", (setup, 1), {"max_restarts": 1}),
        (ValueError, "gpu_count", (setup, 1), {"gpu_count": 1}),
    ):
        with pytest.raises(kind, match=cause):
            Actors(*arguments, **options)
    with pytest.raises(RuntimeError, match="async with"):
        await Actors(setup, 1)(0)
    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    with pytest.raises(RuntimeError, match=r"ray\.init"):
        await Actors(setup, 1).__aenter__()


async def test_the_selector_follows_what_ray_sets_for_each_vendor(monkeypatch):
    from ray._private import accelerators

    from aioze.serving import _ray_worker

    def choose(ids, manager=None, **variables):
        context = SimpleNamespace(get_accelerator_ids=lambda: {"GPU": ids})
        with monkeypatch.context() as patch:
            patch.setattr(ray, "get_runtime_context", lambda: context)
            patch.setattr(os, "environ", variables)
            if manager:
                manager.set_current_process_visible_accelerator_ids(ids)
            return selector()

    nvidia = accelerators.NvidiaGPUAcceleratorManager
    intel = accelerators.IntelGPUAcceleratorManager
    assert choose(["1"], nvidia) == choose(["1"], nvidia, AIOZE_DEVICE="cuda:3") == "cuda"
    assert choose(["GPU-8a"], nvidia, ZE_AFFINITY_MASK="0") == "cuda"
    assert choose(["2", "1"], intel, CUDA_VISIBLE_DEVICES="0") == "intel"
    assert choose(["1"], ONEAPI_DEVICE_SELECTOR="level_zero:1") == "intel"
    assert choose(["1"], nvidia, AIOZE_DEVICE="intel") == "intel:1"
    assert choose([], AIOZE_DEVICE="cuda", CUDA_VISIBLE_DEVICES="0,1") == "cpu"
    assert choose(["1"], nvidia, AIOZE_DEVICE="cpu:1") == "cpu:1"
    with pytest.raises(aioze.DeviceNotFoundError, match="NOSET"):
        choose(["1"], nvidia, RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES="1")
    monkeypatch.setattr(_ray_worker, "_sources", {"cuda"})
    monkeypatch.setattr(_ray_worker, "devices", lambda family: ["cuda:0", "cuda:1"])
    with pytest.raises(aioze.DeviceNotFoundError, match="started before"):
        choose(["1"], nvidia)


async def test_the_code_in_the_docs():
    (code,) = re.findall(r"```py\n(.*?)```", (ROOT / "docs" / "serving.md").read_text(), re.S)
    await until(lambda: ray.cluster_resources()["GPU"] == 1)  # A dead node counts for a while.
    done = run_python("-c", code)
    assert done.returncode == 0, done.stderr


async def test_a_replica_with_a_lost_device_is_unhealthy(tmp_path, driver):
    import on_ray

    np.save(path := tmp_path / "matrix.npy", np.eye(3))
    # Only Serve awaits a destructor, so the collector is given another.
    replica = object.__new__(type("Kept", (on_ray.Replica,), {"__del__": lambda _: None}))
    await replica.__init__(path, on_ray.Limits())
    await replica.check_health()
    driver.fail("zeCommandListAppendLaunchKernel", "DEVICE_LOST")
    with pytest.raises(aioze.DeviceLostError):
        await on_ray.warm_up(replica._index, on_ray.Limits(max_in_flight=1))
    with pytest.raises(aioze.DeviceLostError):
        await replica.check_health()
    await on_ray.Replica.__del__(replica)


async def test_the_search_service_on_ray_serve(tmp_path):
    import on_ray
    from ray import serve

    matrix = np.random.default_rng(0).normal(size=(3000, 16))
    np.save(path := tmp_path / "matrix.npy", matrix)
    units = matrix / np.linalg.norm(matrix, axis=1, keepdims=True)
    await asyncio.to_thread(serve.run, on_ray.build(on_ray.Arguments(embeddings=path)))
    url = "http://127.0.0.1:8000"
    async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=None) as client:
        bodies = [{"vector": row.tolist(), "k": 5} for row in matrix[:40]]
        responses = await asyncio.gather(*(client.post("/search", json=body) for body in bodies))
        for unit, response in zip(units, responses, strict=False):
            assert response.json()["ids"] == np.argsort(-units @ unit)[:5].tolist()
        refused = await client.post("/search", json={"vector": [1]})
        assert (refused.status_code, "not 16" in refused.text) == (422, True)
        assert (await client.get("/health")).json()["rows"] == 3000
        assert 'search_requests_total{status="200"} 40' in (await client.get("/metrics")).text
