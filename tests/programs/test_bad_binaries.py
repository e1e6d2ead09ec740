"""Damaged and foreign programs raise BuildError, and never end the process."""

import hashlib
import struct
from pathlib import Path

import pytest
from support import TESTS, run_python, run_script

import aioze
from aioze._programs import compilers, ptx, saved, spirv

pytestmark = pytest.mark.once

OP_EXTENSION, OP_MEMORY_MODEL, OP_ENTRY_POINT = 10, 14, 15
OP_TYPE_INT, OP_TYPE_ARRAY, OP_CONSTANT = 21, 28, 43
OP_FUNCTION, OP_PARAMETER, OP_FUNCTION_END = 54, 55, 56
OPENCL_MODEL, SHADER_MODEL = (2, 2), (0, 1)
SOURCE = "kernel void k(global float *x) { x[0] = sin(x[1]) + 3; }"


def instruction(opcode, *words, text=b""):
    body = struct.pack(f"<{len(words)}I", *words) + text + bytes(-len(text) % 4)
    return struct.pack("<HH", opcode, 1 + len(body) // 4) + body


def compiled():
    return next(compilers.for_opencl(aioze.devices("cpu")[0]._hardware)).compile(SOURCE, [])


@pytest.mark.cpu_driver
@pytest.mark.asyncio
async def test_every_truncation_and_every_foreign_format(device):
    whole = compiled()
    native = await (await device.load(whole)).native_binary()
    vulkan = whole.replace(
        instruction(OP_MEMORY_MODEL, *OPENCL_MODEL), instruction(OP_MEMORY_MODEL, *SHADER_MODEL)
    )
    foreign = [vulkan, SOURCE.encode(), b".version 8.0\n.target sm_90\n", b"BC\xc0\xde" + bytes(60)]
    foreign.append(Path(aioze._native._binding.__file__).read_bytes())
    cuts = [whole[:at] for at in range(len(whole))]
    cuts += [native[:at] for at in range(1, len(native), 61)]
    # One cut may leave exactly the driver's own binary, which does load.
    drivers_own = native.partition(saved._SEPARATOR)[0]
    for broken in {*foreign, *cuts} - {drivers_own}:
        with pytest.raises(aioze.BuildError):
            await device.load(broken)


@pytest.mark.cpu_driver
def test_spirv_that_ends_the_runtime_ends_only_a_trial(tmp_path):
    # https://github.com/pocl/pocl/issues/2258
    whole = compiled()
    at = whole.index(b"OpenCL.std") - 8
    extension = instruction(OP_EXTENSION, text=b"SPV_ACME_unknown\0")
    (tmp_path / "extension").write_bytes(whole[:at] + extension + whole[at:])
    (tmp_path / "opcode").write_bytes(whole[:-8] + instruction(60000) + whole[-8:])
    (tmp_path / "sound").write_bytes(whole)
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text("print('a banner', flush=True)")
    script = """
    from aioze._programs import trial

    os.environ["PYTHONPATH"] = "site"

    async def main():
        async with aioze.open_device() as device:
            for name in ("extension", "opcode"):
                try:
                    await device.load(name)
                except aioze.BuildError as error:
                    print(repr(error.log))
            os.environ["AIOZE_TRIAL_SECONDS"] = "0.001"
            try:
                await device.load("sound")
            except aioze.BuildError as error:
                print(error)
            del os.environ["AIOZE_TRIAL_SECONDS"]
            await device.load("sound")
            trial._trusted.clear()  # as in the next process, which finds the verdict in the cache
            trial.subprocess = None
            x = await device.zeros(2, "f4")
            await device.launch((await device.load("sound"))["k"], 1, x)
            print(await device.to_host(x))
    asyncio.run(main())
    """
    extension, opcode, slow, result = run_script(script, tmp_path).splitlines()
    assert "SPV_ACME_unknown" in extension and "60000" in opcode and result == "[3. 0.]"
    assert "did not finish the SPIR-V module in 0.001 s" in slow


@pytest.mark.cpu_driver
def test_the_fuzzers_targets_take_their_seeds_and_survive_damage():
    done = run_python(TESTS / "fuzz" / "run.py")
    assert (done.returncode, done.stderr) == (0, "")
    refused = {name: int(count) for name, count in map(str.split, done.stdout.splitlines())}
    assert refused.pop("source_text") == 0  # Any text may be source.
    assert len(refused) == 7 and all(refused.values())


@pytest.mark.parametrize(
    "declaration", [".u" + "9" * 5000 + " a", ".b8 a[0]", ".b8 a[99999999999]", ".b8 a["]
)
def test_an_absurd_ptx_parameter_has_no_type(declaration):
    text = f".entry k(.param {declaration}) .reqntid {'9' * 5000} {{}}"
    assert ptx.read(text.encode()).signatures["k"].parameters[0].kind == "unknown"


def test_hostile_text_is_not_read_in_quadratic_time():
    script = r"""
    import resource
    from aioze._programs import cache, link_faults, ptx
    resource.setrlimit(resource.RLIMIT_CPU, (20, 20))
    for before, repeated, after in [
        *[("", each, "") for each in (".entry a(", ".entry a() ", ".global .a\n", ".func (\n")],
        *[("", each, "") for each in (".extern .shared ", ".extern .func (\n", "__has_include")],
        (".entry a(.u8 ", "a", " !){"), (".entry a(", ".u8 ", "!){"), (".func ", "aaaa", ""),
    ]:
        text = before + repeated * 30_000 + after
        ptx.read(text.encode()), link_faults.explain([], [text]), cache.included_names(text)
    print("read")
    """
    assert run_script(script) == "read"


@pytest.mark.parametrize(
    "text",
    [
        b"",
        b"5",
        b"[" * 100_000,
        b"[1,[],0,0]",
        b'[1,[["QQ==",[5],[]]],0,0]',
        b"[1,[[1,[],[]]],0,0]",
    ],
    ids=lambda text: text[:30].decode(),
)
def test_a_saved_binary_with_a_right_checksum_and_malformed_json(text):
    checksum = hashlib.sha256(b"native" + text).hexdigest().encode()
    with pytest.raises(aioze.BuildError, match="damaged"):
        saved.unpack(b"native" + saved._SEPARATOR + checksum + text)


def test_a_saved_cubin_that_is_cut_inside_its_ptx():
    with pytest.raises(aioze.BuildError, match="cut off"):
        saved.unpack(b"\x7fELF...\0aioze PTX\n.version 8.0\n.entry k(")


def test_a_spirv_parameter_of_an_absurd_size_has_no_type():
    module = [
        spirv.MAGICS[0] + struct.pack("<4I", 0x10000, 0, 10, 0),
        instruction(OP_MEMORY_MODEL, *OPENCL_MODEL),
        instruction(OP_ENTRY_POINT, 6, 5, text=b"k\0"),
        instruction(OP_TYPE_INT, 1, 32, 0),
        instruction(OP_CONSTANT, 1, 2, 2**32 - 1),
        instruction(OP_TYPE_ARRAY, 3, 1, 2),
        instruction(OP_FUNCTION, 1, 5, 0, 4),
        instruction(OP_PARAMETER, 3, 6),
        instruction(OP_FUNCTION_END),
    ]
    assert spirv.read(b"".join(module)).signatures["k"].parameters[0].kind == "unknown"


def test_a_device_number_of_any_length_selects_nothing(monkeypatch):
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", "*:" + "9" * 5000)
    assert aioze.devices("cpu") == []
