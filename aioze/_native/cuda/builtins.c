/* Fills and region copies. Two small kernels do the cases that CUDA's own calls lack: patterns over
 * four bytes, and regions with narrow rows or several slices. */
#include "bridge.h"

enum { THREADS = 256, MAX_BLOCKS = 4096 }; /* the size of a block, and of the largest grid */
enum { WIDE_ROW = 256 }; /* rows of at least this many bytes are left to CUDA's own 2D copy */

/* The start of both kernels. It leaves the thread's index in %i, the number of threads in %step,
 * and the number of items in %n. */
#define GRID_STRIDE                                                                                \
    ".reg .u32 %r<4>; .reg .u64 %i, %step, %n, %to; .reg .pred %p;\n"                              \
    "mov.u32 %r0, %ctaid.x; mov.u32 %r1, %ntid.x; mov.u32 %r2, %tid.x; mov.u32 %r3, %nctaid.x;\n"  \
    "mad.lo.u32 %r2, %r0, %r1, %r2; cvt.u64.u32 %i, %r2; mul.wide.u32 %step, %r1, %r3;\n"          \
    "ld.param.u64 %n, [count];\n"

static const char source[] =
    ".version 7.0\n.target sm_50\n.address_size 64\n"
    /* The number of threads is even, so each thread writes the same one of the pattern's two words
     * throughout. */
    ".visible .entry fill(.param .u64 count, .param .u64 dst, .param .u64 even, .param .u64 odd)\n"
    "{\n" GRID_STRIDE ".reg .u64 %base, %word, %bit;\n"
    "ld.param.u64 %base, [dst]; ld.param.u64 %word, [even];\n"
    "and.b64 %bit, %i, 1; setp.ne.u64 %p, %bit, 0; @%p ld.param.u64 %word, [odd];\n"
    "next: setp.ge.u64 %p, %i, %n; @%p ret;\n"
    "mad.lo.u64 %to, %i, 8, %base; st.u64 [%to], %word;\n"
    "add.u64 %i, %i, %step; bra next;\n"
    "}\n"
    ".visible .entry copy_region(.param .u64 count, .param .u64 width, .param .u64 height,\n"
    "    .param .u64 dst, .param .u64 dst_pitch, .param .u64 dst_slice,\n"
    "    .param .u64 src, .param .u64 src_pitch, .param .u64 src_slice)\n"
    "{\n" GRID_STRIDE ".reg .u64 %w, %h, %x, %y, %z, %row, %t, %from; .reg .u16 %byte;\n"
    "ld.param.u64 %w, [width]; ld.param.u64 %h, [height];\n"
    "next: setp.ge.u64 %p, %i, %n; @%p ret;\n"
    "div.u64 %row, %i, %w; rem.u64 %x, %i, %w; div.u64 %z, %row, %h; rem.u64 %y, %row, %h;\n"
    "ld.param.u64 %to, [dst]; add.u64 %to, %to, %x;\n"
    "ld.param.u64 %t, [dst_pitch]; mad.lo.u64 %to, %y, %t, %to;\n"
    "ld.param.u64 %t, [dst_slice]; mad.lo.u64 %to, %z, %t, %to;\n"
    "ld.param.u64 %from, [src]; add.u64 %from, %from, %x;\n"
    "ld.param.u64 %t, [src_pitch]; mad.lo.u64 %from, %y, %t, %from;\n"
    "ld.param.u64 %t, [src_slice]; mad.lo.u64 %from, %z, %t, %from;\n"
    "ld.u8 %byte, [%from]; st.u8 [%to], %byte;\n"
    "add.u64 %i, %i, %step; bra next;\n"
    "}\n";

ze_result_t load_builtins(struct gpu *gpu) {
    void *module;
    TRY(CU(gpu, ModuleLoadDataEx, &module, source, 0, NULL, NULL));
    TRY(CU(gpu, ModuleGetFunction, &gpu->fill_kernel, module, "fill"));
    return CU(gpu, ModuleGetFunction, &gpu->copy_region_kernel, module, "copy_region");
}

/* Launches one of the two kernels with these arguments, of which the first counts the items. */
static ze_result_t launch_builtin(struct gpu *gpu, void *function, void *stream, uint64_t *values,
                                  size_t count) {
    void *pointers[count];
    for (size_t i = 0; i < count; i++) pointers[i] = &values[i];
    uint64_t blocks = (values[0] + THREADS - 1) / THREADS;
    return CU(gpu, LaunchKernel, function, blocks < MAX_BLOCKS ? (unsigned)blocks : MAX_BLOCKS, 1,
              1, THREADS, 1, 1, 0, stream, pointers, NULL);
}

ze_result_t issue_fill(struct gpu *gpu, void *stream, void *dst, const void *pattern,
                       size_t pattern_size, size_t size) {
    uint64_t words[2] = {0};
    memcpy(words, pattern, pattern_size);
    if (pattern_size == 1) return CU(gpu, MemsetD8Async, dst, (uint8_t)words[0], size, stream);
    if (pattern_size == 2)
        return CU(gpu, MemsetD16Async, dst, (uint16_t)words[0], size / 2, stream);
    if (pattern_size == 4)
        return CU(gpu, MemsetD32Async, dst, (uint32_t)words[0], size / 4, stream);
    uint64_t values[] = {size / 8, (uintptr_t)dst, words[0], words[pattern_size == 16]};
    return launch_builtin(gpu, gpu->fill_kernel, stream, values, COUNT(values));
}

static cuda_plane plane_of(const struct pitched *side) {
    return (cuda_plane){
        .memory_type = CU_MEMORYTYPE_UNIFIED, .address = side->address, .pitch = side->pitch};
}

ze_result_t issue_region_copy(struct gpu *gpu, void *stream, const struct pitched *dst,
                              const struct pitched *src, const ze_copy_region_t *extent) {
    uint64_t width = extent->width, height = extent->height;
    uint64_t depth = extent->depth ? extent->depth : 1;
    if (depth == 1 && width >= WIDE_ROW && dst->pitch < INT32_MAX && src->pitch < INT32_MAX) {
        cuda_copy_2d copy = {plane_of(src), plane_of(dst), width, height};
        /* Within a device, CUDA may refuse a pitch that its own allocator did not choose. */
        CUresult result = cu.Memcpy2DAsync(&copy, stream);
        if (result != CUDA_ERROR_INVALID_VALUE) return translate(gpu, result, "cuMemcpy2DAsync");
    }
    uint64_t values[] = {width * height * depth,  width,      height,
                         (uintptr_t)dst->address, dst->pitch, dst->slice_pitch,
                         (uintptr_t)src->address, src->pitch, src->slice_pitch};
    return launch_builtin(gpu, gpu->copy_region_kernel, stream, values, COUNT(values));
}
