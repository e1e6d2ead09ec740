"""Intel's real GPU driver, in its recording mode, accepts aioze's calls for images."""

import pytest
from recording import run_recorded

pytestmark = [pytest.mark.once, pytest.mark.cpu_driver]

SCRIPT = """
    from image_cases import FORMATS, SAMPLERS, SOURCE

    INLINE = '''
    const sampler_t edge = CLK_ADDRESS_CLAMP_TO_EDGE | CLK_FILTER_LINEAR;
    kernel void blur(read_only image2d_t src, write_only image2d_t dst, read_write image2d_t sum) {
        float4 between = read_imagef(src, edge, (float2)1);
        write_imagef(dst, (int2)0, between);
        write_imagef(sum, (int2)0, between + read_imagef(sum, (int2)0));
    }'''

    async def main():
        async with open_played() as device:
            module = await device.compile(SOURCE + INLINE)
            at, whole, out = [await device.empty((1, 4), dtype) for dtype in ("f4", "i4", "u4")]
            for format in FORMATS:
                n, pixels, reads = format.dimensions, format.pixels(), format.reads
                a, b = [
                    await device.image(format.shape, format.dtype, normalized=format.normalized)
                    for _ in range(2)
                ]
                buffer = await device.empty(format.shape, format.dtype)
                await aioze.gather(
                    device.memcpy(a, pixels),
                    device.launch(module[f"sample{n}"], 1, a, aioze.Sampler(), reads, at, out),
                    device.launch(module[f"store{n}"], 1, a, reads, whole, out),
                    device.memcpy(b[1:], a[:-1]),
                    device.memcpy(buffer, b),
                    device.memcpy(a[1:], buffer[1:]),
                    device.to_host(a[..., 1:, :]),
                )
            a, b, c = [await device.image((600, 700, 4), "f4") for _ in range(3)]
            graph = device.graph()
            graph.memcpy(a, np.zeros(a.shape, "f4"))
            graph.launch(module["blur"], 1, a, b, c)
            for sampler in SAMPLERS:
                graph.launch(module["sample2"], 1, b, aioze.Sampler(*sampler), 0, at, out)
            for _ in range(3):
                await graph.replay()
            parameters = module["blur"]._entry.binder._parameters
            print(parameters[0].kind, *("read" if x.const else "written" for x in parameters))
    asyncio.run(main())
"""
REAL, IN_PLAIN_MEMORY = (f"{kind} read written written" for kind in ("image", "described_image"))


def test_recording_mode(tmp_path):
    assert run_recorded(SCRIPT, tmp_path, "dg1").splitlines()[-1] == REAL
