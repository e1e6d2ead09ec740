"""For each macro of an OpenCL C extension or feature, statements that use what it promises.

They are the body of a kernel that has the parameters of `PARAMETERS`.
"""

PARAMETERS = "global uint *u, global ulong *l, global float *f, local uint *tile"
IMAGES = {
    "__IMAGE_SUPPORT__": ("read_only image2d_t", "u[0] = get_image_width(image);"),
    "__opencl_c_images": ("read_only image2d_t", "f[0] = read_imagef(image, (int2)(0)).x;"),
    "__opencl_c_read_write_images": ("read_write image2d_t", "u[0] = get_image_height(image);"),
    "__opencl_c_3d_image_writes": ("write_only image3d_t", "write_imagef(image, (int4)(0), f[0]);"),
    "cl_khr_3d_image_writes": ("write_only image3d_t", "write_imagef(image, (int4)(0), f[0]);"),
    "cl_khr_depth_images": ("read_only image2d_depth_t", "f[0] = read_imagef(image, (int2)(0));"),
}
"""These need one more parameter, whose type comes first."""


def _ordered(order, scope):
    return f"atomic_fetch_add_explicit((global atomic_uint *)u, 1u, {order}, {scope});"


def _float_atomics():
    operations = {
        "add": "atomic_fetch_add_explicit({0}, ({1})f[0], {2}, memory_scope_device);",
        "min_max": "atomic_fetch_max_explicit({0}, ({1})f[0], {2}, memory_scope_device);",
        "load_store": "atomic_store_explicit({0}, ({1})f[0], {2}, memory_scope_device);",
    }
    return {
        f"__opencl_c_ext_fp{bits}_{space}_atomic_{name}": use.format(
            f"(volatile {space} atomic_{scalar} *){pointer}", scalar, "memory_order_relaxed"
        )
        for bits, scalar in ((16, "half"), (32, "float"), (64, "double"))
        for space, pointer in (("global", "u"), ("local", "tile"))
        for name, use in operations.items()
    }


USES = {
    **_float_atomics(),
    "__opencl_c_atomic_order_acq_rel": _ordered("memory_order_acq_rel", "memory_scope_work_group"),
    "__opencl_c_atomic_order_seq_cst": _ordered("memory_order_seq_cst", "memory_scope_work_group"),
    "__opencl_c_atomic_scope_device": _ordered("memory_order_relaxed", "memory_scope_device"),
    "__opencl_c_atomic_scope_all_devices": _ordered(
        "memory_order_relaxed", "memory_scope_all_svm_devices"
    ),
    "__opencl_c_fp64": "f[0] = sqrt((double)l[0]);",
    "__opencl_c_generic_address_space": "uint *any = u[0] ? (uint *)u : (uint *)tile; *any = 1;",
    "__opencl_c_int64": "l[0] = mul_hi(l[0], l[1]);",
    "__opencl_c_integer_dot_product_input_4x8bit": "u[0] = dot(as_uchar4(u[0]), as_uchar4(u[1]));",
    "__opencl_c_integer_dot_product_input_4x8bit_packed": (
        "u[0] = dot_4x8packed_uu_uint(u[0], u[1]);"
    ),
    "__opencl_c_kernel_clock_scope_device": "l[0] = clock_read_device();",
    "__opencl_c_kernel_clock_scope_sub_group": "l[0] = clock_read_sub_group();",
    "__opencl_c_kernel_clock_scope_work_group": "l[0] = clock_read_work_group();",
    "__opencl_c_named_address_space_builtins": "f[0] = fract(f[1], f + 2);",
    "__opencl_c_program_scope_global_variables": "static global uint calls; u[0] = calls++;",
    "__opencl_c_subgroups": "u[0] = sub_group_reduce_add(u[1]);",
    "__opencl_c_work_group_collective_functions": "u[0] = work_group_reduce_add(u[1]);",
    "cl_amd_media_ops": "u[0] = amd_bitalign(u[0], u[1], u[2]);",
    "cl_amd_media_ops2": "u[0] = amd_bfe(u[0], u[1], u[2]);",
    "cl_clang_storage_class_specifiers": "",
    "cl_ext_float_atomics": "",  # Its functions have macros of their own.
    "cl_intel_bfloat16": "f[0] = (float)((intel_bfloat)f[1] + (intel_bfloat)f[2]);",
    "cl_intel_bfloat16_conversions": "u[0] = intel_convert_bfloat16_as_ushort(f[0]);",
    "cl_intel_required_subgroup_size": "",  # It is an attribute.
    "cl_intel_sigmoid": "f[0] = intel_sigmoid(f[1]);",
    "cl_intel_split_work_group_barrier": (
        "intel_work_group_barrier_arrive(CLK_LOCAL_MEM_FENCE);"
        "intel_work_group_barrier_wait(CLK_LOCAL_MEM_FENCE);"
    ),
    "cl_intel_subgroup_local_block_io": "u[0] = intel_sub_group_block_read(tile);",
    "cl_intel_subgroups": "u[0] = intel_sub_group_shuffle_xor(intel_sub_group_block_read(u), 1u);",
    "cl_intel_subgroups_char": "u[0] = intel_sub_group_block_read_uc((global uchar *)u);",
    "cl_intel_subgroups_long": "l[0] = intel_sub_group_block_read_ul(l);",
    "cl_intel_subgroups_short": "u[0] = intel_sub_group_block_read_us((global ushort *)u);",
    "cl_intel_vec_len_hint": "",  # It is an attribute.
    "cl_khr_byte_addressable_store": "((global uchar *)u)[1] = 1;",
    "cl_khr_extended_bit_ops": "u[0] = bit_reverse(bitfield_extract_unsigned(u[1], 1, 7));",
    "cl_khr_fp16": "f[0] = sqrt((half)f[1]);",
    "cl_khr_fp64": "f[0] = sqrt((double)l[0]);",
    "cl_khr_global_int32_base_atomics": "atom_add(u, 1u);",
    "cl_khr_global_int32_extended_atomics": "atom_max(u, 1u);",
    "cl_khr_int64_base_atomics": "atom_add(l, 1ul);",
    "cl_khr_int64_extended_atomics": "atom_max(l, 1ul);",
    "cl_khr_integer_dot_product": "u[0] = dot_acc_sat_4x8packed_uu_uint(u[0], u[1], u[2]);",
    "cl_khr_kernel_clock": "",  # Its functions have macros of their own.
    "cl_khr_local_int32_base_atomics": "u[0] = atom_add(tile, 1u);",
    "cl_khr_local_int32_extended_atomics": "u[0] = atom_max(tile, 1u);",
    "cl_khr_subgroup_ballot": "u[0] = sub_group_ballot(u[1]).x;",
    "cl_khr_subgroup_clustered_reduce": "u[0] = sub_group_clustered_reduce_add(u[1], 2);",
    "cl_khr_subgroup_extended_types": "u[0] = sub_group_broadcast(as_uchar4(u[1]), 0).x;",
    "cl_khr_subgroup_non_uniform_arithmetic": "u[0] = sub_group_non_uniform_reduce_mul(u[1]);",
    "cl_khr_subgroup_non_uniform_vote": "u[0] = sub_group_elect();",
    "cl_khr_subgroup_rotate": "u[0] = sub_group_rotate(u[1], 1);",
    "cl_khr_subgroup_shuffle": "u[0] = sub_group_shuffle_xor(u[1], 1u);",
    "cl_khr_subgroup_shuffle_relative": "u[0] = sub_group_shuffle_up(u[1], 1u);",
    "cl_khr_subgroups": "u[0] = sub_group_scan_inclusive_add(get_sub_group_local_id());",
}


def kernel_for(macro):
    """A kernel that exists only where the macro is defined."""
    image, body = IMAGES.get(macro) or ("", USES[macro])
    parameters = PARAMETERS + f", {image} image" * bool(image)
    pragma = f"#pragma OPENCL EXTENSION {macro} : enable\n" * macro.startswith("cl_")
    return f"#ifdef {macro}\n{pragma}kernel void use_{macro}({parameters}) {{ {body} }}\n#endif\n"


def source():
    """Extensions come first, since a feature may need the pragma of one."""
    return "".join(map(kernel_for, sorted([*USES, *IMAGES], reverse=True)))
