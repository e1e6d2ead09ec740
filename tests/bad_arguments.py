"""Gives each parameter of the public API every one of many absurd values, under a cap on memory
and on CPU time. It is a script, since a crash is one of the things that it looks for.

It prints each call, and what it gave, on one line.
"""

import asyncio
import inspect
import json
import resource
import warnings
from types import SimpleNamespace

import numpy as np

import aioze

MEMORY, CPU_SECONDS = 1 << 30, 30
SOURCE = """kernel void k(global int *x, int n, float f, float4 v, local int *l) {}
kernel void none() {}"""

VALUES = """
None; True; -1; 0; 2**31; 2**32; 2**40; 2**63 - 1; 2**63; 2**64; -2**63 - 1; 10**400; 10**5000
1.5; 1e300; float("nan"); float("inf"); 1j; np.int64(-2**63); np.uint64(2**64 - 1)
""; "x"; "\\0"; "\\ud800"; "x" * 10**5; b""; b"\\xff" * 64; object(); {}; {1: 2**70}; {-1: 1}
[]; [[]]; [None]; (-1,); (2**40,) * 3; (0, 2**62, 2**62); (1,) * 100; [1.5] * 10**5; range(10**10)
slice(0, 2**70, 2**70); slice(None, None, 0); "V0"; "(2,0)i4"; "(65536,16384)i1"; object
np.arange(2); np.array(3); np.array([None]); np.broadcast_to(np.int32(1), (2**30, 2**30))
freed; elsewhere; closed; foreign; foreign_event; [foreign_event]; [freed]; [elsewhere]
foreign_device; foreign_module; foreign_module["k"]; foreign_device.queue(); foreign_device.graph()
"""

CALLS = """
aioze.devices(X); opened(X); opened(memory_limit=X); opened(max_pending=X); opened(on_error=X)
opened(lists=X); opened(staging_chunk=X); opened(staging_chunks=X); aioze.gather(X); aioze.Local(X)
d.info.has(X); d.info.partition(by=X); d.info.partition(equally=X); d.info.partition(counts=X)
d.empty(X, "i4"); d.empty(4, X); d.empty(4, "i4", kind=X); d.empty(4, "i4", alignment=X)
d.empty(X, "i4", kind="host"); d.empty(X, "i4", kind="shared"); d.zeros(X, "i4"); d.from_host(X)
viewed(d.empty(X, "i4", kind="host")); d.pin(X); d.buffer_at(X); entered(d.reserve(X)); d.settled(X)
d.empty_like(X); d.zeros_like(x, X); aioze.grid(X); aioze.grid(4, X); x.transpose(X)
d.image(X, "u1"); d.image((2, 1), X); d.image((2, 1), "u1", normalized=X); d.to_host(image[X])
d.memcpy(image, X); d.memcpy(X, image); image.texture(X); aioze.Sampler(X); aioze.Sampler(address=X)
d.compile("", language=X); d.load(X); d.load(b"x", constants=X); d.load(b"x", options=X)
d.link(X); d.link(module, X); d.event().fail(X)
d.pipe(X, 1); d.pipe("i4", X); d.pipe("i4", 1, to=X); d.launch(none, 1, cluster=X)
d.queue(priority=X); d.queue(on_error=X); d.queue(max_pending=X); d.queue(fallback=X)
d.memcpy(X, x); d.memcpy(x, X); d.memcpy(X, X); d.to_host(X); d.fill(X, 0); d.fill(x, X)
d.fill(x.view("f4"), X); d.fill(x.view("S4"), X); d.fill(x.view("i2,i2"), X); d.fill(x, 0, after=X)
d.barrier(X); d.queue(max_pending=1).barrier(X); d.prefetch(X); d.advise(x, X)
d.advise(X, "cached"); d.call(id, X); d.call(X); d.native(X); d.native(id, X)
d.enqueue(X); d.enqueue(id, X); d.apply(X); d.apply(model, X); d.apply(model, x, out=X)
aioze.fuse(X); d.apply(aioze.fuse(lambda y, z: y), x, X); d.apply(aioze.fuse(abs), x, out=X)
d.capture(X, x, library="numpy")
d.capture(id, x, library=X); d.capture(id, X, library="numpy")
d.capture(id, x, library="numpy", batch_sizes=X)
recorded.read_file(X, "f"); recorded.write_file("f", x, X)
d.launch(X, 1); recorded.launch(none, X); d.launch(none, 1, group=X); d.launch(none, 1, offset=X)
d.launch(none, 1, cooperative=X); d.launch(none, 1, constants=X); d.launch(none, 1, reaches=X)
d.launch(none, 1, cache=X); d.launch(k, 1, X, 1, 1, v, l); d.launch(k, 1, x, X, 1, v, l)
d.launch(k, 1, x, 1, X, v, l); d.launch(k, 1, x, 1, 1, X, l); d.launch(k, 1, x, 1, 1, v, X)
d.launch(k, 1, x, 1, 1, v, aioze.Local(X)); none.max_cooperative_groups(X); module[X]
module.variable(X, "i4"); d.to_host(x[X]); x[X, X]; x.reshape(X); x.view(X)
viewed(x[:0].reshape(X)); d.to_host(x[:0].view(X))
d.graph().subgraph(X); d.graph().barrier(X); d.graph().replay(after=X)
d.graph().fill(x, 0).update(X, X)
d.attach(X); d.import_memory(X, 4); d.import_memory(handle, X); d.import_memory(handle, 1, offset=X)
d.import_semaphore(X); recorded.wait_semaphore(X, 1); d.signal_semaphore(semaphore, X)
tracing.Trace(X); tracing.Trace(d, limit=X); serving.DeviceGroup(X); serving.DeviceGroup([X])
serving.Batcher(X, max_size=1); serving.Batcher(id, max_size=X); serving.pipeline(id, X)
serving.Batcher(id, max_size=1, max_wait=X); serving.pipeline(id, [], depth=X)
serving.Admission(X, paths=["/"]); serving.Admission(serving.Batcher(id, max_size=1), paths=X)
"""


def items(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(";")]


async def entered(manager):
    async with manager:
        pass


def opened(*args, **options):
    return entered(aioze.open_device(*args, **options))


async def viewed(buffer):
    buffer = await buffer if inspect.isawaitable(buffer) else buffer
    return buffer.numpy()


def cap():
    """Allow `MEMORY` more than the drivers and compilers have already mapped."""
    with open("/proc/self/status") as status:  # noqa: PTH123
        used = next(int(line.split()[1]) << 10 for line in status if line.startswith("VmData"))
    resource.setrlimit(resource.RLIMIT_DATA, (used + MEMORY,) * 2)
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS,) * 2)


async def attempt(call, names):
    try:
        result = eval(call, names)
        if inspect.isawaitable(result) and not isinstance(result, aioze.Node):
            await result
    except Exception as error:
        return [kind.__name__ for kind in type(error).__mro__], str(error)[:300]
    return [], ""


async def main(foreign_device):
    async with (
        aioze.open_device(profile=True, memory_limit=64 << 20) as d,
        aioze.open_device() as other,
    ):
        async with aioze.open_device() as third:
            closed = await third.zeros(4, "i4")
        module = await d.compile(SOURCE)
        scene = SimpleNamespace(
            d=d,
            module=module,
            k=module["k"],
            none=module["none"],
            recorded=d.graph(),  # A size that is legal may take days to run.
            x=await d.zeros(4, "i4", kind="host"),
            model=await d.capture(np.negative, np.zeros(4, "i4"), library="numpy"),
            image=await d.image((4, 1), "i4"),
            v=np.zeros(4, "f4"),
            l=aioze.Local(4),
            handle=(await d.zeros(4, "i4", shareable=True)).share(),
            semaphore=await d.semaphore(),
            closed=closed,
            freed=await d.zeros(4, "i4"),
            elsewhere=await other.zeros(4, "i4"),
            foreign=foreign_device.zeros(4, "i4"),
            foreign_event=foreign_device.event(),
            foreign_device=foreign_device,
            foreign_module=foreign_device.compile(SOURCE),
        )
        scene.freed.free()
        scene.foreign_event.set()
        names = globals() | vars(scene) | {"serving": aioze.serving, "tracing": aioze.tracing}
        values = {text: eval(text, names) for text in items(VALUES)}
        cap()
        for call in items(CALLS):
            code = compile(call, "call", "eval")
            for text, names["X"] in values.items():
                print(json.dumps([call, text]), end="\t", flush=True)
                print(json.dumps(await attempt(code, names)))
        await d.fill(scene.x, 7)
        assert (await d.to_host(scene.x)).tolist() == [7] * 4


if __name__ == "__main__":
    warnings.simplefilter("ignore", RuntimeWarning)
    with aioze.blocking.open_device() as device:
        asyncio.run(main(device))
