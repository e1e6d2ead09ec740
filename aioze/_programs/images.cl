/* OpenCL C's images and samplers, for devices whose compiler has none that aioze can use.
 * image_header.py puts this before a source, and _memory/image_descriptor.py writes `aioze_image`.
 *
 * An image is a pointer to its descriptor, and is `volatile` if the kernel may write it. A sampler
 * is an integer of CLK_* flags. The pixels follow the descriptor or, with AIOZE_CUDA_ARRAYS, lie in
 * a CUDA array. A "texel" is a pixel as a kernel sees it: the bits of four floats, ints or uints.
 */

#undef CLK_NORMALIZED_COORDS_FALSE
#undef CLK_NORMALIZED_COORDS_TRUE
#undef CLK_ADDRESS_NONE
#undef CLK_ADDRESS_CLAMP_TO_EDGE
#undef CLK_ADDRESS_CLAMP
#undef CLK_ADDRESS_REPEAT
#undef CLK_ADDRESS_MIRRORED_REPEAT
#undef CLK_FILTER_NEAREST
#undef CLK_FILTER_LINEAR
#undef CLK_IMAGE_MEM_FENCE
#define CLK_NORMALIZED_COORDS_FALSE 0
#define CLK_NORMALIZED_COORDS_TRUE 1
#define CLK_ADDRESS_NONE 0
#define CLK_ADDRESS_CLAMP_TO_EDGE 2
#define CLK_ADDRESS_CLAMP 4
#define CLK_ADDRESS_REPEAT 6
#define CLK_ADDRESS_MIRRORED_REPEAT 8
#define CLK_FILTER_NEAREST 0x10
#define CLK_FILTER_LINEAR 0x20
#define CLK_IMAGE_MEM_FENCE CLK_GLOBAL_MEM_FENCE

enum { aioze_uint, aioze_sint, aioze_unorm, aioze_snorm, aioze_float };
enum { aioze_address_bits = 14, aioze_descriptor_size = 256 };

/* The descriptor of an image. The host writes it, and kernels only read it. */
typedef struct {
    int width, height, depth, channels;
    int type, channel_size, pixel_size;
    uint one;            /* the alpha of a texel that has none */
    int lowest, highest; /* of a channel of integers */
    float scale, step;   /* of a normalized channel: its highest value, and the reciprocal */
    int is_rgba8, unused; /* The usual format, four normalized bytes, has a fast path for writes. */
    ulong surface, texture;
    ulong filtering[16]; /* textures with the linear filter, by a sampler's lowest four bits */
} aioze_image;

typedef struct { aioze_image facts; } aioze_image1d;
typedef struct { aioze_image facts; } aioze_image2d;
typedef struct { aioze_image facts; } aioze_image3d;
typedef uint aioze_sampler;

/* No launch can pass these types. They exist so that the other kernels of a source still build. */
typedef aioze_image1d aioze_image1d_buffer;
typedef aioze_image2d aioze_image1d_array;
typedef aioze_image3d aioze_image2d_array;

#if __OPENCL_C_VERSION__ >= 120
#define AIOZE_FUNCTION static __attribute__((always_inline, unused))
#else
#define AIOZE_FUNCTION __inline__ __attribute__((always_inline, unused))
#endif
#define AIOZE_BUILT_IN AIOZE_FUNCTION __attribute__((overloadable))
#define AIOZE_FACTS(image) ((__global aioze_image *)(image))

/* ---- Pixels, as the bytes that an image holds. `n` is the number of dimensions. ---- */

#ifdef AIOZE_CUDA_ARRAYS

/* NVIDIA's compiler lacks this scope, which is only for the fence after a write to an image. */
#define memory_scope_work_item memory_scope_work_group

/* Emits one PTX instruction, in its form for `n` dimensions. `operands` binds %0 to %3 to the four
 * values, %4 to the handle, and %5 to %7 to the coordinates. */
#define AIOZE_ASM(qualifier, head, middle, tail, operands)                                         \
    if (n == 1) __asm__ qualifier(head ".1d" middle ",{%5}]" tail operands);                       \
    else if (n == 2) __asm__ qualifier(head ".2d" middle ",{%5,%6}]" tail operands);               \
    else __asm__ qualifier(head ".3d" middle ",{%5,%6,%7,%7}]" tail operands)

#define AIOZE_PLACE "l"(image->surface), "r"(at.x * size), "r"(at.y), "r"(at.z)
#define AIOZE_LOADED : "+r"(a), "+r"(b), "+r"(c), "+r"(d) : AIOZE_PLACE
#define AIOZE_STORED : : "r"(a), "r"(b), "r"(c), "r"(d), AIOZE_PLACE
#define AIOZE_LOAD(head, middle, tail) AIOZE_ASM(volatile, head, middle " [%4", tail, AIOZE_LOADED)
#define AIOZE_STORE(head, type, tail) AIOZE_ASM(volatile, head, type " [%4", tail, AIOZE_STORED)

AIOZE_FUNCTION uint4 aioze_load(__global aioze_image *image, int n, int4 at) {
    int size = image->pixel_size;
    uint a = 0, b = 0, c = 0, d = 0;
    if (size == 4) {
        AIOZE_LOAD("suld.b", ".b32.zero {%0},", ";");
    } else if (size == 16) {
        AIOZE_LOAD("suld.b", ".v4.b32.zero {%0,%1,%2,%3},", ";");
    } else if (size == 8) {
        AIOZE_LOAD("suld.b", ".v2.b32.zero {%0,%1},", ";");
    } else if (size == 2) {
        AIOZE_LOAD("{ .reg .b16 t; suld.b", ".b16.zero {t},", "; cvt.u32.u16 %0, t; }");
    } else {
        AIOZE_LOAD("{ .reg .b16 t; suld.b", ".b8.zero {t},", "; cvt.u32.u8 %0, t; }");
    }
    return (uint4)(a, b, c, d);
}

/* The hardware drops a store outside the image. */
AIOZE_FUNCTION void aioze_store(__global aioze_image *image, int n, int4 at, int size,
                                uint4 bytes) {
    uint a = bytes.x, b = bytes.y, c = bytes.z, d = bytes.w;
    if (size == 4) {
        AIOZE_STORE("sust.b", ".b32.zero", ", {%0};");
    } else if (size == 16) {
        AIOZE_STORE("sust.b", ".v4.b32.zero", ", {%0,%1,%2,%3};");
    } else if (size == 8) {
        AIOZE_STORE("sust.b", ".v2.b32.zero", ", {%0,%1};");
    } else if (size == 2) {
        AIOZE_STORE("{ .reg .b16 t; cvt.u16.u32 t, %0; sust.b", ".b16.zero", ", {t}; }");
    } else {
        AIOZE_STORE("{ .reg .b16 t; cvt.u16.u32 t, %0; sust.b", ".b8.zero", ", {t}; }");
    }
}

/* NVIDIA's OpenCL wants a sampler beside the texture, so the handle is given twice. ptx_images.py
 * takes the second one out. The hardware converts the pixel, so the result is a texel. */
#define AIOZE_FOUND                                                                                \
    : "=r"(a), "=r"(b), "=r"(c), "=r"(d) : "l"(texture), "f"(at.x), "f"(at.y), "f"(at.z)

AIOZE_FUNCTION uint4 aioze_look_up(ulong texture, int n, float4 at) {
    uint a, b, c, d;
    AIOZE_ASM(, "tex", ".v4.u32.f32 {%0,%1,%2,%3}, [%4,%4", ";", AIOZE_FOUND);
    return (uint4)(a, b, c, d);
}

#else

AIOZE_FUNCTION size_t aioze_index(__global aioze_image *image, int4 at) {
    return ((size_t)at.z * image->height + at.y) * image->width + at.x;
}

#define AIOZE_PIXEL(type)                                                                          \
    ((__global type *)((__global uchar *)image + aioze_descriptor_size))[aioze_index(image, at)]

AIOZE_FUNCTION uint4 aioze_load(__global aioze_image *image, int n, int4 at) {
    int size = image->pixel_size;
    if (size == 4) return (uint4)(AIOZE_PIXEL(uint), 0, 0, 0);
    if (size == 16) return AIOZE_PIXEL(uint4);
    if (size == 8) return (uint4)(AIOZE_PIXEL(uint2), 0, 0);
    return (uint4)(size == 2 ? AIOZE_PIXEL(ushort) : AIOZE_PIXEL(uchar), 0, 0, 0);
}

/* Kernels count on a GPU to drop a store outside the image, though OpenCL does not promise it. */
AIOZE_FUNCTION void aioze_store(__global aioze_image *image, int n, int4 at, int size,
                                uint4 bytes) {
    if ((uint)at.x >= (uint)image->width || (uint)at.y >= (uint)image->height ||
        (uint)at.z >= (uint)image->depth)
        return;
    if (size == 4) AIOZE_PIXEL(uint) = bytes.x;
    else if (size == 16) AIOZE_PIXEL(uint4) = bytes;
    else if (size == 8) AIOZE_PIXEL(uint2) = bytes.xy;
    else if (size == 2) AIOZE_PIXEL(ushort) = (ushort)bytes.x;
    else AIOZE_PIXEL(uchar) = (uchar)bytes.x;
}

#endif

/* ---- Between pixels and texels ---- */

AIOZE_FUNCTION uint4 aioze_decode(__global aioze_image *image, uint4 bytes) {
    int size = image->channel_size, type = image->type;
    if (size == 4) return bytes;
    ushort4 pairs = as_ushort4(bytes.xy);
    if (type == aioze_float) return as_uint4(vload_half4(0, (__private half *)&pairs));
    int4 whole;
    if (type == aioze_sint || type == aioze_snorm)
        whole = size == 1 ? convert_int4(as_char4(bytes.x)) : convert_int4(as_short4(pairs));
    else whole = size == 1 ? convert_int4(as_uchar4(bytes.x)) : convert_int4(pairs);
    if (type <= aioze_sint) return as_uint4(whole);
    return as_uint4(fmax(convert_float4(whole) * image->step, -1.0f));
}

/* Reads the texel at coordinates inside the image. A texture's cache does not see the kernel's own
 * stores, so an image that the kernel may have `written` is read through its surface. */
AIOZE_FUNCTION uint4 aioze_texel(__global aioze_image *image, int n, bool written, int4 at) {
#ifdef AIOZE_CUDA_ARRAYS
    if (!written) return aioze_look_up(image->texture, n, convert_float4(at) + 0.5f);
#endif
    return aioze_decode(image, aioze_load(image, n, at));
}

/* Gives a texel the channels that its image lacks. */
AIOZE_FUNCTION uint4 aioze_complete(__global aioze_image *image, uint4 texel) {
    if (image->channels == 4) return texel;
    return (uint4)(texel.x, image->channels == 2 ? texel.y : 0, 0, image->one);
}

/* Packs and stores one pixel. Each of the values must already fit the size of a channel. */
AIOZE_FUNCTION void aioze_put(__global aioze_image *image, int n, int4 at, uint4 channels) {
    if (image->channel_size == 1) channels.x = as_uint(convert_uchar4(channels));
    else if (image->channel_size == 2) channels.xy = as_uint2(convert_ushort4(channels));
    aioze_store(image, n, at, image->pixel_size, channels);
}

AIOZE_FUNCTION void aioze_put_ui(__global aioze_image *image, int n, int4 at, uint4 color) {
    aioze_put(image, n, at, min(color, (uint)image->highest));
}

AIOZE_FUNCTION void aioze_put_i(__global aioze_image *image, int n, int4 at, int4 color) {
    aioze_put(image, n, at, as_uint4(min(max(color, image->lowest), image->highest)));
}

AIOZE_FUNCTION void aioze_put_f(__global aioze_image *image, int n, int4 at, float4 color) {
    uint4 channels = as_uint4(color);
    if (image->is_rgba8) {
        /* Adding 2 to the 23rd rounds a float to a whole number, which is in its low bits. */
        channels = as_uint4(fmin(fmax(color, 0.0f), 1.0f) * 255 + 0x1p23f);
        aioze_store(image, n, at, 4, as_uint(convert_uchar4(channels)));
        return;
    }
    if (image->type != aioze_float) {
        int4 whole = convert_int4_sat_rte(color * image->scale);
        channels = as_uint4(min(max(whole, image->lowest), image->highest));
    } else if (image->channel_size == 2) {
        ushort4 halves;
        vstore_half4_rte(color, 0, (__private half *)&halves);
        channels = convert_uint4(halves);
    }
    aioze_put(image, n, at, channels);
}

/* ---- Sampling, by the formulas of the OpenCL specification ---- */

AIOZE_FUNCTION float aioze_in_pixels(float at, int size, aioze_sampler sampler) {
    uint mode = sampler & aioze_address_bits;
    if (!(sampler & CLK_NORMALIZED_COORDS_TRUE)) return at;
    if (mode == CLK_ADDRESS_REPEAT) at -= floor(at);
    if (mode == CLK_ADDRESS_MIRRORED_REPEAT) at = fabs(at - 2 * rint(0.5f * at));
    return at * size;
}

/* Applies the sampler's addressing mode. Returns an index in the image, or -1 for the border. */
AIOZE_FUNCTION int aioze_settle(int index, int size, aioze_sampler sampler) {
    uint mode = sampler & aioze_address_bits;
    if (mode == CLK_ADDRESS_CLAMP) return (uint)index < (uint)size ? index : -1;
    if (mode == CLK_ADDRESS_REPEAT) index += index < 0 ? size : index >= size ? -size : 0;
    return max(min(index, size - 1), 0);
}

/* Reads the texel at integer coordinates, which may lie outside the image. */
AIOZE_FUNCTION uint4 aioze_pick(__global aioze_image *image, int n, bool written,
                                aioze_sampler sampler, int4 at) {
    int4 inside = (int4)(aioze_settle(at.x, image->width, sampler),
                         n > 1 ? aioze_settle(at.y, image->height, sampler) : 0,
                         n > 2 ? aioze_settle(at.z, image->depth, sampler) : 0, 0);
    if ((sampler & aioze_address_bits) == CLK_ADDRESS_CLAMP && (inside.x | inside.y | inside.z) < 0)
        return 0;
    return aioze_texel(image, n, written, inside);
}

/* Like aioze_pick, for whole numbers that are held in floats. The image's own texture clamps
 * coordinates to its edge, so it serves every mode that does no more than that. */
AIOZE_FUNCTION uint4 aioze_tap(__global aioze_image *image, int n, aioze_sampler sampler,
                               float4 at) {
#ifdef AIOZE_CUDA_ARRAYS
    uint mode = sampler & aioze_address_bits;
    if (mode != CLK_ADDRESS_CLAMP && mode != CLK_ADDRESS_REPEAT)
        return aioze_look_up(image->texture, n, at + 0.5f);
#endif
    return aioze_pick(image, n, false, sampler, convert_int4_sat(at));
}

AIOZE_FUNCTION float4 aioze_blend(float4 low, float4 high, float weight) {
    return (1 - weight) * low + weight * high;
}

AIOZE_FUNCTION float4 aioze_row(__global aioze_image *image, int n, aioze_sampler sampler,
                                float4 at, float4 weights) {
    uint4 low = aioze_tap(image, n, sampler, at);
    uint4 high = aioze_tap(image, n, sampler, (float4)(at.x + 1, at.yzw));
    return aioze_blend(as_float4(low), as_float4(high), weights.x);
}

AIOZE_FUNCTION float4 aioze_plane(__global aioze_image *image, int n, aioze_sampler sampler,
                                  float4 at, float4 weights) {
    float4 low = aioze_row(image, n, sampler, at, weights);
    if (n < 2) return low;
    at.y += 1;
    return aioze_blend(low, aioze_row(image, n, sampler, at, weights), weights.y);
}

/* Reads at float coordinates. `may_blend` is true for floats, which alone have a linear filter. */
AIOZE_FUNCTION uint4 aioze_sample(__global aioze_image *image, int n, bool may_blend,
                                  aioze_sampler sampler, float4 at) {
    bool blends = may_blend && sampler & CLK_FILTER_LINEAR;
#if defined AIOZE_CUDA_ARRAYS && defined __FAST_RELAXED_MATH__
    /* The hardware's filter has weights of only eight bits, so it is for relaxed math alone. */
    if (blends) return aioze_look_up(image->filtering[sampler & 15], n, at);
#endif
    at = (float4)(aioze_in_pixels(at.x, image->width, sampler),
                  n > 1 ? aioze_in_pixels(at.y, image->height, sampler) : 0,
                  n > 2 ? aioze_in_pixels(at.z, image->depth, sampler) : 0, 0);
    if (!blends) return aioze_tap(image, n, sampler, floor(at));
    float4 corner = floor(at - 0.5f), weights = at - 0.5f - corner;
    float4 low = aioze_plane(image, n, sampler, corner, weights);
    if (n < 3) return as_uint4(low);
    corner.z += 1;
    float4 high = aioze_plane(image, n, sampler, corner, weights);
    return as_uint4(aioze_blend(low, high, weights.z));
}

/* ---- The built-in functions ---- */

AIOZE_FUNCTION int aioze_channel_order(__global aioze_image *image) {
    return image->channels == 4 ? CLK_RGBA : image->channels == 2 ? CLK_RG : CLK_R;
}

AIOZE_FUNCTION int aioze_channel_type(__global aioze_image *image) {
    int size = image->channel_size;
    switch (image->type) {
    case aioze_uint:
        return size == 1 ? CLK_UNSIGNED_INT8 : size == 2 ? CLK_UNSIGNED_INT16 : CLK_UNSIGNED_INT32;
    case aioze_sint:
        return size == 1 ? CLK_SIGNED_INT8 : size == 2 ? CLK_SIGNED_INT16 : CLK_SIGNED_INT32;
    case aioze_unorm: return size == 1 ? CLK_UNORM_INT8 : CLK_UNORM_INT16;
    case aioze_snorm: return size == 1 ? CLK_SNORM_INT8 : CLK_SNORM_INT16;
    default: return size == 2 ? CLK_HALF_FLOAT : CLK_FLOAT;
    }
}

#define AIOZE_WIDEN_1(type, at) (type)(at, 0, 0, 0)
#define AIOZE_WIDEN_2(type, at) (type)(at, 0, 0)
#define AIOZE_WIDEN_3(type, at) (type)(at.xyz, 0)
#define AIOZE_RESULT(Color, Texel, texel)                                                          \
    return convert_##Color(as_##Texel(aioze_complete(AIOZE_FACTS(image), texel)))

/* Defines the reads and the write for one number of dimensions and one type of color. The write
 * takes only an image that is declared as written, or else aioze would miss the hazard. */
#define AIOZE_ACCESS(n, Ints, Floats, suffix, Color, Texel, put, may_blend)                        \
    AIOZE_BUILT_IN Color aioze_read_image##suffix(__global const aioze_image##n##d *image,         \
                                                  aioze_sampler sampler, Floats at) {              \
        AIOZE_RESULT(Color, Texel, aioze_sample(AIOZE_FACTS(image), n, may_blend, sampler,         \
                                                AIOZE_WIDEN_##n(float4, at)));                     \
    }                                                                                              \
    AIOZE_BUILT_IN Color aioze_read_image##suffix(__global const aioze_image##n##d *image,         \
                                                  aioze_sampler sampler, Ints at) {                \
        AIOZE_RESULT(Color, Texel, aioze_pick(AIOZE_FACTS(image), n, false, sampler,               \
                                              AIOZE_WIDEN_##n(int4, at)));                         \
    }                                                                                              \
    AIOZE_BUILT_IN Color aioze_read_image##suffix(__global const aioze_image##n##d *image,         \
                                                  Ints at) {                                       \
        return aioze_read_image##suffix(image, CLK_ADDRESS_CLAMP, at);                             \
    }                                                                                              \
    AIOZE_BUILT_IN Color aioze_read_image##suffix(                                                 \
        __global const volatile aioze_image##n##d *image, Ints at) {                               \
        AIOZE_RESULT(Color, Texel, aioze_pick(AIOZE_FACTS(image), n, true, CLK_ADDRESS_CLAMP,      \
                                              AIOZE_WIDEN_##n(int4, at)));                         \
    }                                                                                              \
    AIOZE_BUILT_IN void aioze_write_image##suffix(__global volatile aioze_image##n##d *image,      \
                                                  Ints at, Color color) {                          \
        put(AIOZE_FACTS(image), n, AIOZE_WIDEN_##n(int4, at), convert_##Texel(color));             \
    }                                                                                              \
    void __attribute__((overloadable, unavailable("the image is read_only")))                      \
    aioze_write_image##suffix(__global aioze_image##n##d *image, Ints at, Color color);

#define AIOZE_QUERY(n, Result, name, answer)                                                       \
    AIOZE_BUILT_IN Result aioze_get_image_##name(__global const volatile aioze_image##n##d *of) {  \
        __global aioze_image *image = AIOZE_FACTS(of);                                             \
        return answer;                                                                             \
    }

#define AIOZE_IMAGE(n, Ints, Floats)                                                               \
    AIOZE_ACCESS(n, Ints, Floats, f, float4, float4, aioze_put_f, true)                            \
    AIOZE_ACCESS(n, Ints, Floats, i, int4, int4, aioze_put_i, false)                               \
    AIOZE_ACCESS(n, Ints, Floats, ui, uint4, uint4, aioze_put_ui, false)                           \
    AIOZE_QUERY(n, int, width, image->width)                                                       \
    AIOZE_QUERY(n, int, channel_order, aioze_channel_order(image))                                 \
    AIOZE_QUERY(n, int, channel_data_type, aioze_channel_type(image))

AIOZE_IMAGE(1, int, float)
AIOZE_IMAGE(2, int2, float2)
AIOZE_IMAGE(3, int4, float4)
AIOZE_QUERY(2, int, height, image->height)
AIOZE_QUERY(3, int, height, image->height)
AIOZE_QUERY(3, int, depth, image->depth)
AIOZE_QUERY(2, size_t, array_size, image->height)
AIOZE_QUERY(3, size_t, array_size, image->depth)
AIOZE_QUERY(2, int2, dim, (int2)(image->width, image->height))
AIOZE_QUERY(3, int4, dim, (int4)(image->width, image->height, image->depth, 0))

#ifdef cl_khr_fp16
#pragma OPENCL EXTENSION cl_khr_fp16 : enable
AIOZE_ACCESS(1, int, float, h, half4, float4, aioze_put_f, true)
AIOZE_ACCESS(2, int2, float2, h, half4, float4, aioze_put_f, true)
AIOZE_ACCESS(3, int4, float4, h, half4, float4, aioze_put_f, true)
#pragma OPENCL EXTENSION cl_khr_fp16 : disable
#endif
