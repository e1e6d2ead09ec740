"""What only the CUDA bridge does."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from support import require, run_script

import aioze

pytestmark = [pytest.mark.asyncio, pytest.mark.gpu]

SOURCE = """
extern "C" __global__ void axpy(const float *x, float *y, float a, long long n) {
    long long i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] += a * x[i];
}
__global__ void mirror(int *x) {
    extern __shared__ int tile[];
    tile[threadIdx.x] = x[threadIdx.x];
    __syncthreads();
    x[threadIdx.x] = tile[blockDim.x - 1 - threadIdx.x];
}
"""


async def test_cuda_c(device):
    module = await device.compile(SOURCE, language="cuda")
    x, y = await device.from_host(np.ones(300, np.float32)), await device.zeros(300, np.float32)
    await device.launch(module["axpy"], 512, x.readonly(), y, 2, 299)
    assert (await device.to_host(y)).tolist() == [2] * 299 + [0]
    z = await device.from_host(np.arange(64, dtype=np.int32))
    await device.launch(module["mirror"], 64, z, aioze.Local(256), group=64)
    assert (await device.to_host(z)).tolist() == list(range(64))[::-1]
    with pytest.raises(TypeError, match="argument 3 of axpy"):
        device.launch(module["axpy"], 1, x, y, 2, 1.5)
    with pytest.raises(aioze.BuildError, match="nonsense"):
        await device.compile("__global__ void k() { nonsense; }", language="cuda")


async def test_a_cubin_takes_numpy_values(device, tmp_path):
    require(shutil.which("nvcc"), "nvcc")
    (tmp_path / "k.cu").write_text(SOURCE)
    architecture = f"-arch=sm_{device.info._hardware.device_id}"
    plain = os.environ | {"LD_PRELOAD": ""}  # It crashes under a sanitizer's runtime.
    subprocess.run(["nvcc", "-cubin", architecture, "k.cu"], cwd=tmp_path, env=plain, check=True)
    axpy = (await device.load(tmp_path / "k.cubin"))["axpy"]
    x = await device.from_host(np.ones(4, np.float32))
    await device.launch(axpy, 4, x, x, np.float32(2), np.int64(4))
    assert (await device.to_host(x) == 3).all()
    with pytest.raises(TypeError, match="does not tell the type"):
        device.launch(axpy, 4, x, x, 2.0, 4)
    with pytest.raises(aioze.BuildError, match="cut off"):
        await device.load((tmp_path / "k.cubin").read_bytes()[:1000])


async def test_a_kernel_without_parameters_from_a_macro(device):
    module = await device.compile("#define K(name) kernel void name() {}\nK(made)")
    assert await device.launch(module["made"], 1) is None


async def test_spirv_is_refused(device):
    header = np.array([0x07230203, 0x10000, 0, 9, 0, 3 << 16 | 14, 2, 2], np.uint32)
    with pytest.raises(aioze.UnsupportedError, match="no SPIR-V"):
        await device.load(header.tobytes())


async def test_a_faulting_kernel_loses_the_device():
    script = """
        async def main():
            async with aioze.open_device() as device:
                module = await device.compile("kernel void k(global int *x) { x[0] = 1; }")
                try:
                    await device.launch(module["k"], 1, None)
                except aioze.DeviceLostError as error:
                    print(device.stats().lost, error)
        asyncio.run(main())
    """
    printed = run_script(script)
    assert printed.startswith("True")
    assert "CUDA_ERROR_ILLEGAL_ADDRESS" in printed
