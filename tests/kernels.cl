typedef struct { char tag; float weight; short count; } record;
typedef uint counter;

kernel void empty(void) {}

kernel void scale(global const float *x, global float *y, float a) {
    size_t i = get_global_id(0);
    y[i] = a * x[i];
}

/* Appends a digit, so the result spells the order in which launches ran. */
kernel void push(global long *x, int digit) {
    x[get_global_id(0)] = x[get_global_id(0)] * 10 + digit;
}

kernel void add(global int *x, int amount) { x[get_global_id(0)] += amount; }

/* Runs until the host sets flags[0]. The bound keeps a failed test from hanging the device. */
kernel void spin(global volatile int *flags, long bound) {
    flags[1] = 1;
    for (long i = 0; i < bound && !flags[0]; i++) mem_fence(CLK_GLOBAL_MEM_FENCE);
    flags[2] = flags[0];
}

kernel void scalars(global long *out, global float *real, char a, uchar b, short c, ushort d,
                    int e, uint f, long g, ulong h, float x) {
    out[0] = a, out[1] = b, out[2] = c, out[3] = d, out[4] = e, out[5] = f, out[6] = g, out[7] = h;
    real[0] = x;
}

kernel void pointers(global int *out, global void *any, global const char *bytes,
                     global const record *records, global const float4 *vectors,
                     constant int *table, global const counter *counters) {
    out[0] = any != 0;
    out[1] = bytes ? bytes[0] : -1;
    out[2] = records ? records[1].count : -1;
    out[3] = vectors ? vectors[1].z : -1;
    out[4] = table ? table[2] : -1;
    out[5] = counters ? counters[0] : -1;
}

kernel void by_value(global float *out, record r, float4 v) {
    out[0] = r.tag + r.weight + r.count;
    out[1] = v.x + 10 * v.w;
}

constant int primes[] = {2, 3, 5, 7};

kernel void work_items(global int *out) {
    size_t i = get_global_id(0) +
               get_global_size(0) * (get_global_id(1) + get_global_size(1) * get_global_id(2));
    global int *mine = out + 23 * i;
    for (int d = 0; d < 3; d++) {
        *mine++ = get_global_id(d);
        *mine++ = get_local_id(d);
        *mine++ = get_group_id(d);
        *mine++ = get_global_size(d);
        *mine++ = get_local_size(d);
        *mine++ = get_num_groups(d);
        *mine++ = get_global_offset(d);
    }
    *mine++ = get_work_dim();
    *mine = primes[i % 4];
}

/* Reverses each group through three separate local arrays. */
kernel void mirror(global int *x, local int *first, local int *second) {
    local int fixed[64];
    size_t i = get_global_id(0), l = get_local_id(0), other = get_local_size(0) - 1 - l;
    first[l] = x[i], second[l] = 100 * x[i], fixed[l] = 10000 * x[i];
    barrier(CLK_LOCAL_MEM_FENCE);
    x[i] = first[other] + second[other] + fixed[other];
}

kernel __attribute__((reqd_work_group_size(4, 2, 1))) void fixed_group(global int *out) {
    out[0] = get_local_size(0) * 10 + get_local_size(1);
}
