/* The kernels of test_pipes.py, as OpenCL C and as CUDA C. Every wait in them is bounded. */
#include <aioze/pipe.h>

#ifdef __CUDACC__
#define KERNEL extern "C" __global__
#define GLOBAL
#define ID (blockIdx.x * blockDim.x + threadIdx.x)
#define INCREMENT(counter) atomicAdd(counter, 1)
#else
#define KERNEL kernel
#define GLOBAL global
#define ID get_global_id(0)
#define INCREMENT atomic_inc
#endif

#if defined(cl_nv_pragma_unroll) && !defined(AIOZE_PIPE_ON_NVIDIA_)
#error the header has not found the clock, so its waits would be far too long
#endif

#define PATIENCE 8000000 /* microseconds */

/* Each work-item writes its own numbers in order, and counts those that went in. */
KERNEL void produce(aioze_pipe out, int each, GLOBAL int *written) {
    for (int i = 0; i < each; i++) {
        int item = ID * each + i;
        if (!aioze_pipe_write_for(out, &item, PATIENCE)) return;
        INCREMENT(written);
    }
}

KERNEL void offer(aioze_pipe out, int first, GLOBAL int *written) {
    int item = first + ID;
    if (aioze_pipe_try_write(out, &item)) INCREMENT(written);
}

KERNEL void finish(aioze_pipe p) { aioze_pipe_close(p); }

/* Each work-item keeps what it reads in its own row. Then it notes whether the pipe was closed. */
KERNEL void consume(aioze_pipe in, GLOBAL int *rows, int width, GLOBAL int *closed) {
    int item;
    for (int i = 0; i < width && aioze_pipe_read_for(in, &item, PATIENCE); i++)
        rows[ID * width + i] = item;
    if (aioze_pipe_is_closed(in)) INCREMENT(closed);
}

KERNEL void peek(aioze_pipe in, GLOBAL int *found, int microseconds) {
    int item = -1;
    found[0] = microseconds ? aioze_pipe_read_for(in, &item, microseconds)
                            : aioze_pipe_try_read(in, &item);
    found[1] = item;
}

/* These two forms have no bound, so they are called only when they need not wait. */
KERNEL void unbounded(aioze_pipe in, aioze_pipe out) {
    int item;
    if (aioze_pipe_is_closed(in) && aioze_pipe_read(in, &item)) (void)aioze_pipe_write(out, &item);
}

/* It closes its output at the first zero, and goes on until its input is closed. */
KERNEL void square(aioze_pipe in, aioze_pipe out) {
    int item;
    while (aioze_pipe_read_for(in, &item, PATIENCE)) {
        if (!item) aioze_pipe_close(out);
        item *= item;
        if (item && !aioze_pipe_write_for(out, &item, PATIENCE)) return;
    }
}

typedef struct {
    unsigned char bytes[7];
} odd;

KERNEL void relay_odd(aioze_pipe in, aioze_pipe out) {
    odd item;
    while (aioze_pipe_read_for(in, &item, PATIENCE))
        if (!aioze_pipe_write_for(out, &item, PATIENCE)) return;
}

typedef struct {
    int index;
    float half_of_it;
    short parts[4];
} hit;

KERNEL void records(aioze_pipe hits, aioze_pipe bytes) {
    hit item = {(int)ID, ID * 0.5f, {1, 2, 3, (short)-ID}};
    unsigned char small = ID;
    if (aioze_pipe_try_write(hits, &item)) (void)aioze_pipe_try_write(bytes, &small);
}

KERNEL void add(GLOBAL int *x, int n) { x[ID] += n; }
