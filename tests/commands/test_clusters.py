"""Launches whose groups form clusters."""

import numpy as np
import pytest
import pytest_asyncio

import aioze
from aioze._programs import clusters

pytestmark = [pytest.mark.asyncio, pytest.mark.once]

# Every work-item of a cluster passes both barriers, so these kernels end by themselves.
SOURCE = r"""
__device__ void meet() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ void rotate(const int *x, int *y, int *tile) {
    unsigned rank, count, at = blockIdx.x * blockDim.x + threadIdx.x;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    asm("mov.u32 %0, %%cluster_nctarank;" : "=r"(count));
    int *theirs;
    asm("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(tile), "r"((rank + 1) % count));
    tile[threadIdx.x] = x[at];
    meet();
    y[at] = theirs[threadIdx.x];
    meet();
}

extern "C" __global__ void neighbour(const int *x, int *y) {
    extern __shared__ int tile[];
    rotate(x, y, tile);
}

extern "C" __global__ void __cluster_dims__(2, 1, 1) in_pairs(const int *x, int *y) {
    __shared__ int tile[64];
    rotate(x, y, tile);
}

extern "C" __global__ void shape(char unused, unsigned *out) {
    asm("mov.u32 %0, %%cluster_nctaid.x;" : "=r"(out[0]));
    asm("mov.u32 %0, %%cluster_nctaid.y;" : "=r"(out[1]));
    asm("mov.u32 %0, %%cluster_nctaid.z;" : "=r"(out[2]));
}
"""
RANKS = r"""
kernel void ranks(global uint *out) {
    uint rank;
    __asm__("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    out[get_global_id(0)] = rank;
}
"""
GROUPS, GROUP = 48, 64
TILE = aioze.Local(4 * GROUP)


@pytest_asyncio.fixture
async def module(device):
    if not device.info.has("clusters"):
        pytest.skip("needs compute capability 9.0")
    return await device.compile(SOURCE, language="cuda")


@pytest_asyncio.fixture
async def data_and_buffers(device):
    data = np.random.default_rng(0).integers(1, 1 << 30, GROUPS * GROUP, np.int32)
    return data, await device.from_host(data), await device.zeros(data.size, np.int32)


def rotated(data, cluster):
    return np.roll(data.reshape(-1, cluster, GROUP), -1, axis=1).ravel()


@pytest.mark.gpu
async def test_a_group_reads_its_neighbours_local_memory(device, module, data_and_buffers):
    data, x, y = data_and_buffers
    for cluster in 2, 3, 8, 16, 1, None:  # A cluster must not stay behind for the plain launch.
        device.launch(module["neighbour"], x.size, x, y, TILE, group=GROUP, cluster=cluster)
        assert np.array_equal(await device.to_host(y), rotated(data, cluster or 1)), cluster


@pytest.mark.gpu
async def test_a_kernel_that_declares_its_cluster(device, module, data_and_buffers):
    data, x, y = data_and_buffers
    for cluster in None, 2:
        device.fill(y, 0)
        device.launch(module["in_pairs"], x.size, x, y, group=GROUP, cluster=cluster)
        assert np.array_equal(await device.to_host(y), rotated(data, 2))
    with pytest.raises(ValueError, match=r"requires the cluster \(2, 1, 1\), not \(4, 1, 1\)"):
        device.launch(module["in_pairs"], x.size, x, y, group=GROUP, cluster=4)


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"cooperative": True}, {"cache": "local"}])
async def test_three_dimensions_with_other_options(device, module, options):
    out = await device.zeros(3, np.uint32)
    queue = device.queue(priority="high")
    queue.launch(module["shape"], (8, 3, 4), 0, out, group=2, cluster=(1, 3, 2), **options)
    assert (await device.to_host(out)).tolist() == [1, 3, 2]


@pytest.mark.gpu
async def test_opencl_c_with_an_offset(device, module):
    ranks, out = (await device.compile(RANKS))["ranks"], await device.zeros(36, np.uint32)
    device.launch(ranks, 32, out, group=1, cluster=16, offset=4)
    assert (await device.to_host(out)).tolist() == [0] * 4 + [*range(16)] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("lists", ["immediate", "regular"])
async def test_a_graph_keeps_each_launchs_cluster(module, lists):
    async with aioze.open_device(lists=lists) as device:
        kernel = (await device.compile(SOURCE, language="cuda"))["neighbour"]
        data = np.arange(GROUPS * GROUP, dtype=np.int32)
        x, y = await device.from_host(data), await device.zeros(data.size, np.int32)
        graph = device.graph()
        graph.launch(kernel, x.size, x, y, TILE, group=GROUP, cluster=4)
        graph.launch(kernel, x.size, y, x, TILE, group=GROUP, cluster=6)
        for _ in range(5):
            await graph.replay()
            data = rotated(rotated(data, 4), 6)
            assert np.array_equal(await device.to_host(x), data)
        assert [run.is_ready for run in graph._snapshot._runs] == [True]


@pytest.mark.gpu
async def test_a_cluster_that_does_not_fit_is_refused_at_the_call(device, module, data_and_buffers):
    _, x, y = data_and_buffers
    for cluster, text in (5, "does not divide"), (48, r"at most \d+ groups"), (0, "at least one"):
        with pytest.raises(ValueError, match=text):
            device.launch(module["neighbour"], x.size, x, y, TILE, group=GROUP, cluster=cluster)
    await device.launch(module["neighbour"], 0, x, y, TILE, group=GROUP, cluster=2)


@pytest.mark.cpu_driver
async def test_other_devices_refuse(device, kernels):
    x = await device.zeros(64, np.int32)
    assert not device.info.has("clusters")
    for size, commands in (64, device), (0, device), (64, device.graph()):
        with pytest.raises(aioze.UnsupportedError, match="'clusters'"):
            commands.launch(kernels["add"], size, x, 1, group=8, cluster=2)
    with pytest.raises(TypeError, match="cluster is an int"):
        device.launch(kernels["add"], 64, x, 1, cluster="2")


async def test_the_driver_is_asked_once_for_each_shape_of_launch(device, kernels, monkeypatch):
    asked = []

    def limits(handle, group, shared, most, required):
        asked.append(shared)
        most[0] = 1 if shared else 2

    monkeypatch.setattr(clusters, "has", lambda hardware, aspect: True)
    monkeypatch.setattr(clusters, "_bridge", lambda: (limits, 0))
    entry = kernels["add"]._entry
    grid = entry.grid(4 * GROUP, GROUP)
    assert len({clusters.cluster_tail(entry, grid, (2, 1, 1), ()) for _ in range(3)}) == 1
    with pytest.raises(ValueError, match="at most 1 groups"):
        clusters.cluster_tail(entry, grid, (2, 1, 1), (TILE,))
    assert asked == [0, TILE.nbytes]
