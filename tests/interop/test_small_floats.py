"""bfloat16 and the float8 types, in buffers, DLPack and kernels."""

import gc
from importlib.util import find_spec

import ml_dtypes
import numpy as np
import pytest
from support import require, run_script

from aioze._memory import dlpack

pytestmark = pytest.mark.asyncio

# The type codes of dlpack.h.
CODES = {
    "bfloat16": 4,
    "float8_e3m4": 7,
    "float8_e4m3": 8,
    "float8_e4m3b11fnuz": 9,
    "float8_e4m3fn": 10,
    "float8_e4m3fnuz": 11,
    "float8_e5m2": 12,
    "float8_e5m2fnuz": 13,
    "float8_e8m0fnu": 14,
}
VALUES = [0.5, 1, 2, 4]


@pytest.mark.once
@pytest.mark.parametrize("name", CODES)
async def test_a_buffer_leaves_and_arrives_by_dlpack(device, name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    buffer = await device.from_host(np.array(VALUES, dtype), kind="host")
    capsule = buffer.__dlpack__(max_version=(1, 1))
    header, tensor = dlpack._open(capsule)
    assert (tensor.code, tensor.bits, tensor.lanes) == (CODES[name], 8 * dtype.itemsize, 1)
    assert name == "bfloat16" or header.minor >= 1
    for source in (buffer[::2], buffer.numpy()[::2]):
        imported = await device.from_dlpack(source)
        assert (imported.dtype, imported.address) == (dtype, buffer.address)
        assert (await device.to_host(imported)).astype(float).tolist() == VALUES[::2]


@pytest.fixture(scope="module")
def torch():
    require(find_spec("torch"), "torch")
    import torch

    gc.collect()
    gc.freeze()  # Later tests' collections need not walk its objects.
    return torch


@pytest.mark.once
@pytest.mark.parametrize("name", ["bfloat16", "float8_e4m3fn", "float8_e5m2"])
async def test_pytorch_reads_the_same_numbers(device, torch, name):
    kind = "device" if device.info.id.startswith("cuda") else "host"
    buffer = await device.from_host(np.array(VALUES, name), kind=kind)
    tensor = torch.from_dlpack(buffer)
    assert (tensor.dtype, tensor.float().tolist()) == (getattr(torch, name), VALUES)
    imported = await device.from_dlpack(tensor.clone())
    assert (await device.to_host(imported)).astype(float).tolist() == VALUES


@pytest.mark.once
async def test_a_kernel_takes_the_bits_but_never_another_float(device):
    module = await device.compile("""
    kernel void widen(global const ushort *x, global const uchar *y, global float *out) {
        size_t i = get_global_id(0);
        ushort upper = y[i] << 8;
        out[i] = as_float((uint)x[i] << 16) + vload_half(0, (half *)&upper);
    }
    kernel void halves(global half *x) {}
    """)
    x = await device.from_host(np.array(VALUES, ml_dtypes.bfloat16))
    y = await device.from_host(np.array(VALUES, ml_dtypes.float8_e5m2))
    out = await device.empty(4, np.float32)
    device.launch(module["widen"], 4, x, y, out)
    assert (await device.to_host(out)).tolist() == [1, 2, 4, 8]
    with pytest.raises(TypeError, match="takes float16, not bfloat16"):
        device.launch(module["halves"], 1, x)
    with pytest.raises(TypeError, match="takes uint16, not float8_e5m2"):
        device.launch(module["widen"], 4, y, y, out)


@pytest.mark.once
async def test_ml_dtypes_is_imported_only_when_it_is_needed():
    script = """
    with aioze.blocking.open_device() as device:
        np.from_dlpack(device.zeros(4, "u2", kind="host"))
        assert "ml_dtypes" not in sys.modules
        x = device.zeros(4, "bfloat16", kind="host")
        print(x.dtype)
        sys.modules["ml_dtypes"] = None
        for attempt in (lambda: device.empty(4, "float8_e5m2"), lambda: device.from_dlpack(x)):
            try:
                attempt()
            except Exception as error:
                print(type(error).__name__, "pip install" in str(error))
    """
    assert run_script(script) == "bfloat16\nUnsupportedError True\nBufferError True"
