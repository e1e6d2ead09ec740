/* Kernels for every way to use an image. `at` has a float4 or an int4 for each work-item. */
#pragma OPENCL EXTENSION cl_khr_3d_image_writes : enable

#define ITEM get_global_id(0)

/* `reads` is 0 for floats, 1 for ints and 2 for uints, and the result has their bits. */
#define READ(arguments)                                                                            \
    (reads == 0   ? as_uint4(read_imagef arguments)                                                \
     : reads == 1 ? as_uint4(read_imagei arguments)                                                \
                  : read_imageui arguments)

#define KERNELS(n, place)                                                                          \
    kernel void sample##n(read_only image##n##d_t image, sampler_t sampler, int reads,             \
                          global const float4 *at, global uint4 *out) {                            \
        out[ITEM] = READ((image, sampler, at[ITEM].place));                                        \
    }                                                                                              \
    kernel void load##n(image##n##d_t image, int reads, global const int4 *at,                     \
                        global uint4 *out) {                                                       \
        out[ITEM] = READ((image, at[ITEM].place));                                                 \
    }                                                                                              \
    kernel void store##n(__write_only image##n##d_t image, int reads, global const int4 *at,       \
                         global const uint4 *values) {                                             \
        if (reads == 0) write_imagef(image, at[ITEM].place, as_float4(values[ITEM]));              \
        if (reads == 1) write_imagei(image, at[ITEM].place, as_int4(values[ITEM]));                \
        if (reads == 2) write_imageui(image, at[ITEM].place, values[ITEM]);                        \
    }

KERNELS(1, x)
KERNELS(2, xy)
KERNELS(3, xyzw)

kernel void pick(read_only image2d_t image, sampler_t sampler, int reads, global const int4 *at,
                 global uint4 *out) {
    out[ITEM] = READ((image, sampler, at[ITEM].xy));
}

kernel void query(read_only image1d_t a, write_only image2d_t b, read_only image3d_t c,
                  global int *out) {
    int answers[] = {
        get_image_width(a),
        get_image_width(b),
        get_image_height(b),
        get_image_dim(b).x,
        get_image_dim(b).y,
        get_image_width(c),
        get_image_height(c),
        get_image_depth(c),
        get_image_dim(c).x,
        get_image_dim(c).y,
        get_image_dim(c).z,
        get_image_channel_order(a) == CLK_R,
        get_image_channel_order(b) == CLK_RG,
        get_image_channel_order(c) == CLK_RGBA,
        get_image_channel_data_type(a) == CLK_UNORM_INT8,
        get_image_channel_data_type(b) == CLK_FLOAT,
        get_image_channel_data_type(c) == CLK_SIGNED_INT16,
    };
    for (int i = 0; i < 17; i++) out[i] = answers[i];
}
