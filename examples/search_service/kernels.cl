/* Exact nearest neighbours by cosine similarity. Rows and queries come with unit length.
 *
 * Built with GROUP (work-items in a group, a power of two), ROWS (for each work-item) and TILE
 * (queries for each work-item). A block is GROUP * ROWS rows, stored as [dimension][row], so that
 * neighbouring work-items read neighbouring floats. Scores are [query][block][row]. */

#define BLOCK (GROUP * ROWS)
#define NONE (-2.0f) /* below every cosine */

/* A group scores one block against TILE queries, with the sums in registers. The groups of one block
 * are neighbours, so that all but the first find it in the cache. `queries` has whole tiles. */
kernel void score(global const float *matrix, global const float *queries, global float *scores,
                  int rows, int blocks, int dims, int count) {
    int item = get_local_id(0), group = get_group_id(0), tiles = (count + TILE - 1) / TILE;
    int block = group / tiles, first = group % tiles * TILE;
    matrix += (size_t)block * dims * BLOCK + item;
    queries += (size_t)first * dims;

    float sums[TILE][ROWS] = {{0}};
#pragma unroll 4
    for (int d = 0; d < dims; d++) {
        float x[ROWS];
#pragma unroll
        for (int r = 0; r < ROWS; r++) x[r] = matrix[(size_t)d * BLOCK + r * GROUP];
#pragma unroll
        for (int q = 0; q < TILE; q++) {
            float weight = queries[(size_t)q * dims + d];
#pragma unroll
            for (int r = 0; r < ROWS; r++) sums[q][r] += weight * x[r];
        }
    }
#pragma unroll
    for (int q = 0; q < TILE; q++) {
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
            int row = block * BLOCK + r * GROUP + item;
            if (first + q < count)
                scores[(size_t)(first + q) * blocks * BLOCK + row] = row < rows ? sums[q][r] : NONE;
        }
    }
}

/* The whole group finds the first of the largest values. It leaves the value in best[0], and its
 * place in where[0]. */
static void find_best(global const float *values, int size, local float *best, local int *where) {
    int item = get_local_id(0), place = size;
    float value = NONE;
    barrier(CLK_LOCAL_MEM_FENCE | CLK_GLOBAL_MEM_FENCE);
    for (int i = item; i < size; i += GROUP) {
        if (values[i] > value) {
            value = values[i];
            place = i;
        }
    }
    best[item] = value;
    where[item] = place;
    barrier(CLK_LOCAL_MEM_FENCE);
    for (int stride = GROUP / 2; stride > 0; stride /= 2) {
        if (item < stride) {
            float other = best[item + stride];
            int other_place = where[item + stride];
            if (other > value || (other == value && other_place < place)) {
                best[item] = value = other;
                where[item] = place = other_place;
            }
        }
        barrier(CLK_LOCAL_MEM_FENCE);
    }
}

/* A group finds the peak, or best score, of one block for one query. */
kernel void find_peaks(global const float *scores, global float *peaks) {
    local float best[GROUP];
    local int where[GROUP];
    find_best(scores + (size_t)get_group_id(0) * BLOCK, BLOCK, best, where);
    if (get_local_id(0) == 0) peaks[get_group_id(0)] = best[0];
}

/* A group answers one query. It takes the best row of the block with the highest peak, strikes it
 * out and finds that block's new peak, k times. So a round reads the peaks and one block. */
kernel void top_k(global float *scores, global float *peaks, global int *ids,
                  global float *similarities, int blocks, int k) {
    local float best[GROUP];
    local int where[GROUP];
    size_t query = get_group_id(0);
    scores += query * blocks * BLOCK;
    peaks += query * blocks;
    for (int rank = 0; rank < k; rank++) {
        find_best(peaks, blocks, best, where);
        int block = where[0];
        find_best(scores + block * BLOCK, BLOCK, best, where);
        if (get_local_id(0) == 0) {
            int row = block * BLOCK + where[0];
            ids[query * k + rank] = row;
            similarities[query * k + rank] = best[0];
            scores[row] = NONE;
        }
        find_best(scores + block * BLOCK, BLOCK, best, where);
        if (get_local_id(0) == 0) peaks[block] = best[0];
    }
}
