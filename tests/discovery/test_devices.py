"""What devices report about themselves, their sub-devices, and the variables that hide them."""

import dataclasses
import json
import os
import re
import subprocess
import uuid
from ctypes.util import find_library

import numpy as np
import pytest
from support import KERNELS, ROOT, require, run_script

import aioze
from aioze._discovery.aspects import ASPECTS
from aioze._discovery.info import describe
from aioze._ze import chips
from aioze._ze.hardware import INTEL, NVIDIA, QueueGroup, driver_version

PAGE = (ROOT / "docs" / "devices.md").read_text()
SHAPE = os.environ.get("AIOZE_CPU_SHAPE") or "host"
TILES = {"AIOZE_CPU_SHAPE": "tiles", "AIOZE_DEVICE": "cpu"}


def fake_gpu(id="intel:0", **facts):
    """Return the `DeviceInfo` of a GPU that reports these facts."""
    real = aioze.devices()[0]._hardware
    return describe(dataclasses.replace(real, **{"type": 1, "chip": None} | facts), id)


def ids(found):
    return [info.id for info in found]


# ---- DeviceInfo ----


def test_what_every_device_tells():
    found = aioze.devices()
    assert len({info.uuid for info in found}) == len(set(found)) == len(found)
    for info in found:
        assert info.uuid == str(uuid.UUID(bytes=info._hardware.uuid))
        assert info.driver_version > (1, 0, 0)
        assert "ZE_experimental_global_offset" in info.extensions
        assert info.compute_units >= 1
        assert info.compute_engines >= info._hardware.groups[0].engines >= 1
        assert 0 < info.max_local_memory < info.max_allocation
        assert info.max_argument_bytes >= 1024
        assert all(size >= 1024 for size in info.cache_sizes)
        assert 1 <= max(info.sub_group_sizes) <= max(info.max_group_size) <= info.max_group_items
        assert min(info.max_group_count) >= 65535
        assert (info.parent, info.root) == (None, info)


@pytest.mark.asyncio
async def test_the_limits_and_languages_are_the_ones_in_force(device, kernels):
    info = device.info
    too_many = 2 * info.max_group_items
    with pytest.raises(ValueError, match=str(info.max_group_size[0])):
        device.launch(kernels["empty"], too_many, group=too_many)
    if "cuda" not in info.languages:
        assert info.languages == ("opencl",)
        with pytest.raises(aioze.UnsupportedError, match="CUDA C"):
            await device.compile("", language="cuda")


@pytest.mark.cpu_driver
def test_each_shape_identifies_itself():
    info = aioze.devices()[0]
    identity = info.architecture, info.family, info.ip_version, info.api_version, info.pci_address
    assert (*identity, info.copy_engines) == {
        "host": (os.uname().machine, "unknown", None, (1, 14), None, 3),
        "integrated": ("lnl", "Xe2", (20, 4, 4), (1, 6), "0000:00:02.0", 0),
        "discrete": ("bmg-g21", "Xe2", (20, 1, 0), (1, 14), "0000:03:00.0", 1),
        "tiles": ("pvc", "Xe-HPC", (12, 60, 7), (1, 14), "0000:03:00.0", 5),
        "legacy": ("dg1", "Xe-LP", (12, 10, 0), (1, 5), "0000:03:00.0", 1),
    }[SHAPE]
    assert (info.vendor, info.vendor_id, info.pci_id) == ("unknown", 0, None)
    hardware = info._hardware
    clock = hardware.ticks_per_second, hardware.timestamp_bits, hardware.kernel_timestamp_bits
    assert clock == ((10**9, 64, 64) if SHAPE == "host" else (19_200_000, 36, 32))
    assert hardware.trusts_immediate_lists == (SHAPE != "legacy")
    assert hardware.groups[0].engines == (4 if SHAPE in ("host", "tiles") else 1)


@pytest.mark.once
@pytest.mark.cpu_driver
def test_a_driver_that_cannot_tell_the_pci_address_keeps_its_device():
    script = """
        from aioze._cpu_controls import CpuControls
        CpuControls().fail("zeDevicePciGetPropertiesExt", "UNINITIALIZED")
        print([info.pci_address for info in aioze.devices()])
    """
    direct = {"ZE_ENABLE_ALT_DRIVERS": None}
    assert run_script(script, **TILES | direct) == "[None, '0000:04:00.0']"


@pytest.mark.gpu
def test_an_nvidia_gpu_agrees_with_nvidia_smi():
    info = aioze.devices()[0]
    query = "--query-gpu=name,compute_cap,pci.bus_id,pci.device_id"
    command = ["nvidia-smi", f"--id=GPU-{info.uuid}", query, "--format=csv,noheader"]
    name, capability, address, pci = subprocess.check_output(command, text=True).strip().split(", ")
    assert (info.name, info.vendor, info.languages) == (name, "NVIDIA", ("opencl", "cuda"))
    assert info.architecture == f"sm_{capability.replace('.', '')}"
    assert address.lower().endswith(info.pci_address)
    assert info.pci_id in (int(pci, 16) >> 16, None)
    assert info.sub_group_sizes == (32,)
    assert min(info.clock_mhz, info.memory_clock_mhz, *info.cache_sizes) > 100


# ---- Architectures ----

# An IP version as Intel's driver packs it, and one PCI id, for each chip.
KNOWN = {
    "skl": (0x02400009, 0x1912),
    "kbl": (0x02404009, 0x5917),
    "cfl": (0x02408009, 0x3E92),
    "apl": (0x0240C000, 0x5A85),
    "glk": (0x02410000, 0x3185),
    "whl": (0x02414000, 0x3EA0),
    "aml": (0x02418000, 0x591C),
    "cml": (0x0241C000, 0x9BC5),
    "icl": (0x02C00000, 0x8A52),
    "lkf": (0x02C04000, 0x9840),
    "ehl": (0x02C08000, 0x4E61),
    "tgl": (0x03000000, 0x9A49),
    "rkl": (0x03004000, 0x4C8B),
    "adl-s": (0x03008000, 0xA780),
    "adl-p": (0x0300C000, 0xA7AD),
    "adl-n": (0x03010000, 0x46D1),
    "dg1": (0x03028000, 0x4905),
    "dg2-g10": (0x030DC008, 0x56A0),
    "dg2-g11": (0x030E0005, 0x56C1),
    "dg2-g12": (0x030E4000, 0x5696),
    "pvc": (0x030F0007, 0x0BD5),
    "pvc-vg": (0x030F4007, 0x0BD4),
    "mtl-u": (0x03118004, 0x7D45),
    "mtl-h": (0x0311C004, 0x7D55),
    "arl-h": (0x03128004, 0x7D51),
    "bmg-g21": (0x05004000, 0xE20B),
    "bmg-g31": (0x05008000, 0xE223),
    "lnl": (0x05010004, 0x64A0),
    "ptl-h": (0x07800004, 0xB080),
    "ptl-u": (0x07804000, 0xB090),
    "wcl": (0x0780C001, 0xFD80),
    "nvl-s": (0x07810004, 0xD740),
    "nvl-u": (0x07814004, 0xD741),
    "nvl-p": (0x08C28004, 0xD75F),
    "cri": (0x08C2C000, 0x674F),
}


@pytest.mark.once
@pytest.mark.parametrize("row", chips.CHIPS, ids=lambda row: row.architecture)
def test_every_chip_is_reached_by_ip_version_and_by_pci_id(row):
    packed, pci_id = KNOWN[row.architecture]
    assert chips.identify(chips.unpack(packed), 0) is row
    assert chips.identify(None, pci_id) is row
    for listed in re.findall(r"\w+", row.pci_ids):
        assert chips.identify(None, int(listed, 16)) is row
    info = fake_gpu(chip=row, vendor_id=INTEL, device_id=pci_id)
    assert (info.vendor, info.pci_id) == ("Intel", pci_id)
    assert re.search(rf"^\| `{info.family}` \|[^|]*`{info.architecture}`", PAGE, re.M)


def test_the_ip_version_comes_first_and_an_unknown_chip_is_no_error():
    assert chips.identify((20, 1, 0), 0x9A49).architecture == "bmg-g21"
    assert chips.identify((99, 0, 0), 0x9A49).architecture == "tgl"
    assert chips.identify((99, 0, 0), 0xE20E) is None
    info = fake_gpu(vendor_id=INTEL, device_id=0xE20E)
    assert (info.architecture, info.family, info.pci_id) == ("unknown", "unknown", 0xE20E)


def test_nvidia_families():
    capabilities = 52, 61, 70, 75, 86, 89, 90, 120, 990
    found = [fake_gpu(vendor_id=NVIDIA, device_id=each, pci_address=None) for each in capabilities]
    families = " ".join(info.family for info in found)
    assert families == "Maxwell Pascal Volta Turing Ampere Ada Hopper Blackwell unknown"
    assert (found[6].architecture, found[6].pci_id) == ("sm_90", None)
    assert [info.has("item_progress") for info in found[1:3]] == [False, True]


def test_which_chips_are_trusted_with_immediate_lists():
    def trusted(api, packed):
        version = driver_version(INTEL, api, packed)
        return {c.architecture for c in chips.CHIPS if chips.trusts_immediate_lists(c, version)}

    new = {c.architecture for c in chips.CHIPS if c.ip >= (20, 0)} | {"pvc", "pvc-vg"}
    assert trusted((1, 5), 0x01030000 + 30819) == new
    assert trusted((1, 5), 0x01030000 + 30820) == new | {"dg2-g10", "dg2-g11", "dg2-g12"}
    assert chips.trusts_immediate_lists(None, (1, 17, 39000))
    assert driver_version(NVIDIA, (1, 14), 0x0C040000) == (12, 4, 0)


def ask_intels_driver(folder, chip, expression, **variables):
    """Evaluate the expression for each `info` that the real driver lists in its recording mode."""
    found = find_library("ze_intel_gpu") and find_library("ze_loader")
    require(found, "Intel's GPU driver and the loader (intel-opencl-icd, libze1)")
    printed = run_script(
        f"import json; print(json.dumps([{expression} for info in aioze.devices()]))",
        folder,
        NEOReadDebugKeys="1",
        SetCommandStreamReceiver="1",
        ProductFamilyOverride=chip,
        AUBDumpCaptureFileName="/dev/null",
        ZE_ENABLE_VALIDATION_LAYER="1",
        ZE_ENABLE_PARAMETER_VALIDATION="1",
        AIOZE_DEVICE=None,
        **{"ONEAPI_DEVICE_SELECTOR": "level_zero:gpu"} | variables,
    )
    return json.loads(printed.splitlines()[-1])


@pytest.mark.once
@pytest.mark.cpu_driver
@pytest.mark.parametrize(
    ("chip", "expected"),
    [
        ("skl", ["skl", False, True, [8, 16, 32], False]),
        ("dg1", ["dg1", True, False, [8, 16, 32], False]),
        ("pvc", ["pvc", True, True, [16, 32], True]),
        ("tgllp", ["unknown", False, False, [8, 16, 32], False]),  # It has a simulator's PCI id.
    ],
)
def test_chips_on_intels_driver(tmp_path, chip, expected):
    expression = """(info.vendor, info.has("priority"), info.architecture, info.discrete,
        info.has("fp64"), info.sub_group_sizes, info._hardware.trusts_immediate_lists)"""
    assert ask_intels_driver(tmp_path, chip, expression) == [["Intel", True, *expected]]


@pytest.mark.once
@pytest.mark.cpu_driver
def test_tiles_on_intels_driver(tmp_path):
    def listed(**variables):
        expression = "(info.id, info.root.compute_units // info.compute_units)"
        variables |= {"CreateMultipleSubDevices": "2", "ONEAPI_DEVICE_SELECTOR": "level_zero:*,*.*"}
        return ask_intels_driver(tmp_path, "pvc", expression, **variables)

    assert listed() == [["intel:0", 1], ["intel:0.0", 2], ["intel:0.1", 2]]
    assert listed(ZE_AFFINITY_MASK="0.1") == [["intel:0", 1]]


# ---- Aspects ----


def check_column(info, column):
    """Compare the device's aspects with one column of the table in the docs."""
    lines = re.search(r"^\| Aspect .*?\n\n", PAGE, re.M | re.S)[0].strip().splitlines()
    head, _, *rows = ([cell.strip(" `") for cell in line.split("|")[1:-1]] for line in lines)
    table = {row[0]: row[head.index(column)] for row in rows}
    assert list(table) == list(ASPECTS)
    if info.total_memory <= 4 << 30:
        table["large_buffers"] = "no"
    fixed = {name: cell for name, cell in table.items() if cell != "varies"}
    assert {name: "yes" if info.has(name) else "no" for name in fixed} == fixed
    assert info.aspects == set(filter(info.has, table))


@pytest.mark.cpu_driver
def test_the_table_of_aspects_on_the_cpu_driver():
    check_column(aioze.devices()[0], SHAPE)


@pytest.mark.gpu
def test_the_table_of_aspects_on_cuda():
    check_column(aioze.devices()[0], "cuda")


def test_large_buffers_need_the_memory_and_a_way_to_ask_for_it():
    def has(total, largest, *extensions):
        facts = {"total_memory": total << 30, "max_allocation": largest << 30}
        return fake_gpu(extensions=frozenset(extensions), **facts).has("large_buffers")

    relaxed = "ZE_experimental_relaxed_allocation_limits"
    assert [has(8, 5), has(8, 4, relaxed)] == [True, True]
    assert [has(8, 4), has(4, 2, relaxed)] == [False, False]


def test_an_unknown_aspect():
    info = aioze.devices()[0]
    with pytest.raises(ValueError, match=r"unknown aspect 'fp128'.* fp16, fp64, .*kernel_fusion"):
        info.has("fp128")
    with pytest.raises(TypeError, match="string, not list"):
        info.has(["fp64"])


# ---- Sub-devices ----


@pytest.fixture
def card():
    """Two tiles of 512 compute units, each with four compute slices."""
    copy = QueueGroup(2, False, True, 3, 1)
    groups = QueueGroup(0, True, True, 4, 16), QueueGroup(1, True, True, 1, 16), copy
    tile = fake_gpu(vendor_id=INTEL, groups=groups, compute_units=512, tiles=())._hardware
    return fake_gpu(vendor_id=INTEL, groups=groups, compute_units=1024, tiles=(tile, tile))


def test_partitioning_by_domain(card):
    tiles = card.partition(by="numa")
    assert ids(tiles) == ["intel:0.0", "intel:0.1"]
    slices = tiles[1].partition(by="compute_slice")
    assert ids(slices) == [f"intel:0.1.{index}" for index in range(4)]
    assert card.partition(by="next_partitionable") == tiles
    assert tiles[1].partition(by="next_partitionable") == slices
    for index, part in enumerate(slices):
        assert (part.parent, part.parent.parent, part.root) == (tiles[1], card, card)
        assert (part.compute_units, part.compute_engines, part.copy_engines) == (128, 1, 3)
        engines = [(group.engines, group.first_index) for group in part._hardware.groups]
        assert engines == [(1, index), (0, 0), (3, 0)]
    for info, expected in ((card, "tiles"), (tiles[0], "compute_slices"), (slices[0], None)):
        for aspect, domain in (("tiles", "numa"), ("compute_slices", "compute_slice")):
            assert info.has(aspect) == (aspect == expected)
            if aspect != expected:
                with pytest.raises(aioze.UnsupportedError, match=f"{info.id} has no {aspect}"):
                    info.partition(by=domain)


def test_partitioning_by_size(card):
    assert ids(card.partition(equally=512)) == ["intel:0.0", "intel:0.1"]
    eighths = card.partition(equally=np.int64(128))
    assert ids(eighths) == [f"intel:0.{tile}.{index}" for tile in range(2) for index in range(4)]
    assert eighths[7].parent.id == "intel:0.1"
    mixed = card.partition(counts=iter([128, 512, 128]))
    assert ids(mixed) == ["intel:0.1.0", "intel:0.0", "intel:0.1.1"]
    assert card.partition(counts=[128] * 8) == eighths


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ({}, TypeError, "exactly one"),
        ({"by": "numa", "equally": 512}, TypeError, "exactly one"),
        ({"by": 1}, TypeError, "string"),
        ({"by": "socket"}, ValueError, "numa, compute_slice"),
        ({"by": "l2_cache"}, aioze.UnsupportedError, "by l2_cache"),
        ({"equally": 1.5}, TypeError, "integer"),
        ({"equally": True}, TypeError, "integer"),
        ({"equally": 0}, ValueError, "at least 1"),
        ({"equally": 256}, aioze.UnsupportedError, "have 512 or 128"),
        ({"counts": 2}, TypeError, "iterable"),
        ({"counts": []}, ValueError, "empty"),
        ({"counts": [128, -128]}, ValueError, "at least 1"),
        ({"counts": [512, 512, 128]}, ValueError, "1152.* 1024"),
        ({"counts": [512, 100]}, aioze.UnsupportedError, "have 512 or 128"),
    ],
)
def test_bad_partitions(card, how, error, message):
    with pytest.raises(error, match=message):
        card.partition(**how)


@pytest.mark.asyncio
async def test_sub_devices_open_and_work_where_there_are_any():
    root = aioze.devices()[0]
    if not root.has("tiles"):
        for how in ({"by": "next_partitionable"}, {"equally": 1}, {"counts": [1]}):
            with pytest.raises(aioze.UnsupportedError, match="neither tiles nor compute_slices"):
                root.partition(**how)
        with pytest.raises(aioze.DeviceNotFoundError):
            await aioze.open_device(f"{root.id}.0")
        return
    first, tile = root.partition(by="numa")
    assert len({root.uuid, first.uuid, tile.uuid}) == 3
    assert tile.total_memory * 2 == root.total_memory
    assert tile.compute_units * 2 == root.compute_units
    last = tile.partition(by="compute_slice")[-1]
    for selector, info in ((tile, tile), (f" {root.id.upper()}.1.3 ", last)):
        async with aioze.open_device(selector) as device:
            assert (device.info, device.info.root) == (info, root)
            scale = (await device.compile(KERNELS))["scale"]
            x = await device.from_host(np.arange(8, dtype=np.float32))
            await device.launch(scale, 8, x, x, 2.0)
            assert (await device.to_host(x)).tolist() == list(range(0, 16, 2))
    for missing in (".2", ".0.4", ".0.0.0", ".", ".*", ".-1"):
        with pytest.raises(aioze.DeviceNotFoundError, match=f"sub-devices {first.id}, {tile.id}"):
            await aioze.open_device(root.id + missing)


# ---- Selection variables ----


@pytest.mark.once
@pytest.mark.cpu_driver
@pytest.mark.parametrize(
    ("mask", "expected"),
    [
        ("1", "cpu:0 0000:04:00.0 0301 True"),
        ("1.0,0,7,0.9", "cpu:0 0000:03:00.0 0300 True\ncpu:1 0000:04:00.0 0101 False"),
        ("0.1,0.0", "cpu:0 0000:03:00.0 0300 True"),
        ("2,x", "cpu: its driver lists no device; ZE_AFFINITY_MASK is '2,x'"),
    ],
)
def test_the_affinity_mask(mask, expected):
    """The UUID ends in a bit for each tile, and the card's number."""
    script = """
        from aioze._discovery.drivers import absences
        for info in aioze.devices():
            print(info.id, info.pci_address, info.uuid[-4:], info.has("tiles"))
        print(*absences(("cpu",)))
    """
    assert run_script(script, **TILES, ZE_AFFINITY_MASK=mask) == expected


@pytest.mark.once
@pytest.mark.cpu_driver
def test_the_affinity_mask_leaves_the_cpu_itself():
    script = "print(aioze.devices('cpu')[0].id)"
    assert run_script(script, AIOZE_CPU_SHAPE="host", ZE_AFFINITY_MASK="3") == "cpu:0"


@pytest.mark.once
@pytest.mark.cpu_driver
def test_the_oneapi_selector():
    # The devices that are listed, and which of 0, 0.1, 0.1.2 and 1 can be selected by id.
    cases = {
        "": ["0 1", "0 0.1 0.1.2 1"],
        " OpenCL : GPU ;": ["0 1", "0 0.1 0.1.2 1"],
        "*:cpu,fpga": ["", ""],
        "level_zero:*;cuda:*;hip:0": ["", ""],
        "native_cpu:01,5": ["1", "1"],
        "*:*.*": ["0.0 0.1 1.0 1.1", "0.1 0.1.2"],
        "opencl:1,0.1": ["1 0.1", "0.1 0.1.2 1"],
        "opencl:0.1.*;!opencl:*.*.0": ["0.1.1 0.1.2 0.1.3", "0.1.2"],
        "opencl:*,*.*;!*:0": ["1 1.0 1.1", "1"],
        "!opencl:1": ["0", "0 0.1 0.1.2"],
        "!opencl:0.1": ["0 1", "0 1"],
    }
    script = f"""
        import json
        results = {{}}
        for value in {list(cases)}:
            os.environ["ONEAPI_DEVICE_SELECTOR"] = value
            listed = [info.id[4:] for info in aioze.devices("cpu")]
            by_id = [id for id in ("0", "0.1", "0.1.2", "1") if aioze.devices("cpu:" + id)]
            results[value] = " ".join(listed), " ".join(by_id)
        print(json.dumps(results))
    """
    assert json.loads(run_script(script, **TILES)) == cases


@pytest.mark.once
@pytest.mark.cpu_driver
def test_a_driver_that_the_oneapi_selector_omits_is_not_started():
    script = "aioze.devices(); print(open('/proc/self/maps').read())"
    variables = {"AIOZE_DEVICE": None, "ZE_ENABLE_ALT_DRIVERS": None}
    maps = run_script(script, ONEAPI_DEVICE_SELECTOR="opencl:*", **variables)
    assert [name in maps for name in ("_cpu_driver", "_cuda_driver", "libze")] == [1, 0, 0]


@pytest.mark.asyncio
@pytest.mark.parametrize(("value", "hidden"), [("hip:*", "it"), ("!*:*", r"\w+:0")])
async def test_a_hidden_device_is_explained(monkeypatch, value, hidden):
    info = aioze.devices()[0]
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", value)
    reason = re.escape(f"ONEAPI_DEVICE_SELECTOR={value!r} hides ") + hidden
    for selector in (None, info, "gpu", lambda info: 1):
        with pytest.raises(aioze.DeviceNotFoundError, match=reason):
            await aioze.open_device(selector)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("gpu", "backend:devices"),
        ("!", "backend:devices"),
        ("vulkan:0", "backend 'vulkan'"),
        ("cuda:", "'' is not a device"),
        ("cuda:0,-1", "'-1' is not a device"),
        ("*:0.gpu", "'0.gpu' is not a device"),
        ("*:0.0.0.0", "'0.0.0.0' is not a device"),
    ],
)
def test_a_malformed_oneapi_selector(monkeypatch, value, message):
    monkeypatch.setenv("ONEAPI_DEVICE_SELECTOR", value)
    with pytest.raises(ValueError, match=f"ONEAPI_DEVICE_SELECTOR=.*{message}"):
        aioze.devices()


@pytest.mark.gpu
def test_cuda_visible_devices():
    wanted = aioze.devices("cuda")[-1].uuid
    script = "print(*[f'{info.id} {info.uuid}' for info in aioze.devices('cuda')])"
    assert run_script(script, CUDA_VISIBLE_DEVICES=f"GPU-{wanted}") == f"cuda:0 {wanted}"
    assert run_script(script, CUDA_VISIBLE_DEVICES="") == ""


@pytest.mark.once
def test_what_depends_on_the_release_of_intels_driver():
    def intel(version, build, **facts):
        return fake_gpu(vendor_id=INTEL, version=version, driver_version=(*version, build), **facts)

    releases = [((1, 5), 40000), ((1, 6), 32148), ((1, 6), 32149), ((1, 7), 0)]
    ordered = [intel(*each)._hardware.has_in_order_lists for each in releases]
    assert ordered == [False, False, True, True]
    relaxing = frozenset({"ZE_experimental_relaxed_allocation_limits"})
    on_wsl = intel((1, 3), 27642, max_allocation=1 << 30, total_memory=8 << 30, extensions=relaxing)
    relaxed = [on_wsl._hardware.relaxes_limit_for(gibibytes << 30) for gibibytes in (2, 4, 5)]
    assert (relaxed, on_wsl.has("large_buffers")) == ([True, False, False], False)
