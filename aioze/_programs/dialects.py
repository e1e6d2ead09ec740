"""The extensions of OpenCL C that a device has, for a front end that knows no device.

Left alone, opencl-clang offers either no extension or every one that it has heard of, including
those of FPGAs and of other vendors.
"""

from collections.abc import Iterable
from typing import NamedTuple

from .._ze.hardware import Hardware


def _names(prefix: str, names: str) -> tuple[str, ...]:
    return tuple(prefix + name for name in names.split())


def _float_atomics(bits: int, operations: str) -> tuple[str, ...]:
    spaces = (f"__opencl_c_ext_fp{bits}_{space}_atomic_" for space in ("global", "local"))
    return tuple(name for prefix in spaces for name in _names(prefix, operations))


# These need nothing of a device that OpenCL C 2.0 does not need.
_STANDARD = (
    "cl_clang_storage_class_specifiers",
    *_names("__cl_clang_", "bitfields function_pointers function_scope_local_variables"),
    *_names("__cl_clang_", "non_portable_kernel_param_types variadic_functions"),
    *_names("cl_khr_", "byte_addressable_store 3d_image_writes depth_images subgroups"),
    *_names("cl_khr_global_int32_", "base_atomics extended_atomics"),
    *_names("cl_khr_local_int32_", "base_atomics extended_atomics"),
    *_names("__opencl_c_atomic_", "order_acq_rel order_seq_cst scope_device scope_all_devices"),
    *_names("__opencl_c_", "generic_address_space program_scope_global_variables subgroups"),
    *_names("__opencl_c_", "images read_write_images 3d_image_writes"),
    *_names("__opencl_c_", "int64 work_group_collective_functions"),
)
# What Intel's CPU runtime and all of its GPUs since Tiger Lake have in common.
_INTEL = (
    *_names("cl_intel_", "subgroups subgroups_char subgroups_short subgroups_long"),
    *_names("cl_intel_", "subgroup_local_block_io required_subgroup_size"),
    *_names("cl_khr_subgroup_", "ballot clustered_reduce extended_types shuffle shuffle_relative"),
    *_names("cl_khr_subgroup_non_uniform_", "arithmetic vote"),
    "cl_ext_float_atomics",
    *_float_atomics(32, "add min_max"),
    *_float_atomics(16, "load_store min_max"),
)
# The GPU compiler of older drivers lacks these, and ends the process if it meets one.
_RECENT = (
    *_names("cl_khr_", "extended_bit_ops integer_dot_product"),
    *_names("__opencl_c_integer_dot_product_input_", "4x8bit 4x8bit_packed"),
)
_RECENT_API = 1, 6
_HALF_SUMS = _float_atomics(16, "add")
_INTEL_CPU = (
    *_names("cl_khr_", "subgroup_rotate kernel_clock"),
    *_names("__opencl_c_kernel_clock_scope_", "device work_group sub_group"),
    *_names("cl_intel_", "bfloat16_conversions vec_len_hint"),
    *_HALF_SUMS,
)
_DOUBLES = ("cl_khr_fp64", "__opencl_c_fp64")
_DOUBLE_ATOMICS = _float_atomics(64, "add min_max")
_LONG_ATOMICS = _names("cl_khr_int64_", "base_atomics extended_atomics")
# No launch can pass OpenCL's pipes or queues, so their macros are undefined. The features stay
# enabled, so that a source which uses them still builds for the sake of its other kernels.
_UNUSABLE = _names("__opencl_c_", "pipes device_enqueue")

# The translator to SPIR-V uses each of these only for a function of an extension above.
_SPIRV_EXTENSIONS = (
    *_names("SPV_EXT_shader_atomic_", "float_add float16_add float_min_max"),
    *_names("SPV_KHR_", "bit_instructions subgroup_rotate shader_clock"),
    *_names("SPV_INTEL_", "subgroups bfloat16_conversion"),
)


class Dialect(NamedTuple):
    """How to make the front end offer exactly a device's extensions."""

    arguments: str
    """The arguments for the front end, beside the user's options."""
    withheld: tuple[str, ...]
    """The macros to undefine, since some headers define them whatever the arguments say."""


def withheld_from_ocloc(hardware: Hardware) -> tuple[str, ...]:
    """Return the macros that ocloc defines for a chip, though the driver lacks their features."""
    too_recent = (*_RECENT, "cl_intel_split_work_group_barrier")
    return *_HALF_SUMS, *_UNUSABLE, *(too_recent if hardware.version < _RECENT_API else ())


def undefining(withheld: Iterable[str]) -> str:
    """Return the lines that undefine these macros at the top of a source.

    They also hide dot products in OpenCL C 1.2, which has their macro but not their functions.
    """
    if not (lines := "".join(f"#undef {name}\n" for name in withheld)):
        return ""
    old = "#if __OPENCL_C_VERSION__ < 200\n#undef cl_khr_integer_dot_product\n#endif\n"
    return f"{lines}{old}#line 1\n"


def for_device(hardware: Hardware, intel_gpu: bool, intel_cpu: bool, portable: bool) -> Dialect:
    """Return a device's dialect.

    A `portable` one leaves out the SPIR-V extensions that only a newer driver might know.
    """
    intel = intel_gpu or intel_cpu
    groups = (
        (_STANDARD, True),
        (("cl_khr_fp16",), hardware.has_fp16),
        (_DOUBLES, hardware.has_fp64),
        (_LONG_ATOMICS, hardware.has_atomic64),
        (_INTEL, intel),
        (_RECENT, intel_cpu or (intel_gpu and hardware.version >= _RECENT_API)),
        (_DOUBLE_ATOMICS, intel and hardware.has_fp64 and hardware.has_atomic64),
        (_INTEL_CPU, intel_cpu),
    )
    offered = [name for names, present in groups if present for name in names]
    lacking = [name for names, present in groups if not present for name in names]
    arguments = "-emit-spirv -cl-ext=-all" + "".join(f",+{x}" for x in (*offered, *_UNUSABLE))
    if portable:
        arguments += " --spirv-ext=-all" + "".join(f",+{x}" for x in _SPIRV_EXTENSIONS if intel)
    return Dialect(arguments, (*lacking, *_UNUSABLE))
