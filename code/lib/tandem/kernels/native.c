/* The CPU's kernels, for AVX2 and AVX-512. native.py compiles this on first use, and has the calls' contracts. */

#include <immintrin.h>
#include <math.h>
#include <stdint.h>
#include <string.h>

#ifdef __AVX512BW__
#define LANES 16
#define TILE 12 /* rows of x at once: twice as many sums, two vectors of weights and two spares fill the registers */
#define V(name) _mm512_##name
typedef __m512 floats;
typedef __m512i ints;
#define load_half_vector(at) _mm256_loadu_si256((const __m256i *)(at))
#else
#define LANES 8
#define TILE 6
#define V(name) _mm256_##name
typedef __m256 floats;
typedef __m256i ints;
#define load_half_vector(at) _mm_loadu_si128((const __m128i *)(at))
#endif

#define PANEL (2 * LANES) /* outputs at once */
#define BLOCK 512         /* inputs at once. 512 products of an int16 and an int8 just fit an int32 */
#define BAND (16 * TILE)  /* rows of x that pass over a panel before the next is read */
#define PAGE 32
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define INLINE static inline __attribute__((always_inline))
#define EACH_ROW _Pragma("GCC unroll 12") for (int r = 0; r < rows; r++)

const int panel_size = PANEL, block_size = BLOCK;

/* A tile of x times a block of a panel, added to sums[row][PANEL]. Meanwhile `ahead` is read into the cache. */
typedef struct {
    const char *x, *weights, *ahead;
    const float *x_scales, *weight_scales;
    float *sums;
    long steps, ahead_step;
} Tile;

/* x is [step][row] and the weights are [step][PANEL]. */
INLINE void float_tile(const Tile *tile, const int rows, const int weight_bytes) {
    floats left[TILE], right[TILE];
    const float *x = (const float *)tile->x;
    const char *w = tile->weights, *ahead = tile->ahead;
    EACH_ROW left[r] = right[r] = V(setzero_ps)();
#pragma GCC unroll 4
    for (long step = tile->steps, stride = tile->ahead_step; step--; x += rows, w += PANEL * weight_bytes) {
        const char *second = w + LANES * weight_bytes;
        floats a = weight_bytes == 4 ? V(loadu_ps)((const float *)w) : V(cvtph_ps)(load_half_vector(w));
        floats b = weight_bytes == 4 ? V(loadu_ps)((const float *)second) : V(cvtph_ps)(load_half_vector(second));
        _mm_prefetch(ahead += stride, _MM_HINT_T1);
        EACH_ROW {
            floats value = V(set1_ps)(x[r]);
            left[r] = V(fmadd_ps)(value, a, left[r]);
            right[r] = V(fmadd_ps)(value, b, right[r]);
        }
    }
    EACH_ROW {
        float *sums = tile->sums + r * PANEL;
        V(storeu_ps)(sums, V(loadu_ps)(sums) + left[r]);
        V(storeu_ps)(sums + LANES, V(loadu_ps)(sums + LANES) + right[r]);
    }
}

INLINE ints add_products(ints sum, ints a, ints b) {
    sum = V(add_epi32)(sum, V(madd_epi16)(a, b));
#ifndef UNPINNED
    __asm__("" : "+v"(sum)); /* else the compiler reorders the unrolled sums, and runs out of registers */
#endif
    return sum;
}

/* A step is two inputs: x is int16 [step][row][2] and the weights are int8 [step][PANEL][2]. */
INLINE void int_tile(const Tile *tile, const int rows) {
    ints left[TILE], right[TILE];
    const int32_t *x = (const int32_t *)tile->x;
    const char *w = tile->weights, *ahead = tile->ahead;
    EACH_ROW left[r] = right[r] = V(set1_epi32)(0);
#pragma GCC unroll 4
    for (long step = tile->steps, stride = tile->ahead_step; step--; x += rows, w += 2 * PANEL) {
        ints a = V(cvtepi8_epi16)(load_half_vector(w)), b = V(cvtepi8_epi16)(load_half_vector(w + PANEL));
        _mm_prefetch(ahead += stride, _MM_HINT_T1);
        EACH_ROW {
            ints pair = V(set1_epi32)(x[r]);
            left[r] = add_products(left[r], pair, a);
            right[r] = add_products(right[r], pair, b);
        }
    }
    floats a = V(loadu_ps)(tile->weight_scales), b = V(loadu_ps)(tile->weight_scales + LANES);
    EACH_ROW {
        float *sums = tile->sums + r * PANEL;
        floats scale = V(set1_ps)(tile->x_scales[r]);
        V(storeu_ps)(sums, V(fmadd_ps)(V(cvtepi32_ps)(left[r]), a * scale, V(loadu_ps)(sums)));
        V(storeu_ps)(sums + LANES, V(fmadd_ps)(V(cvtepi32_ps)(right[r]), b * scale, V(loadu_ps)(sums + LANES)));
    }
}

/* Each number of rows gets its own code, so that the sums stay in registers. */
static void run_tile(const Tile *tile, int rows, int weight_bytes) {
#define CASE(n) \
    case n: weight_bytes == 1 ? int_tile(tile, n) : weight_bytes == 2 ? float_tile(tile, n, 2) : float_tile(tile, n, 4); break;
    switch (rows) {
        CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
#if TILE > 6
        CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
#endif
    }
}

/* One block of one row, as int16 pairs `stride` apart. Returns its scale, which is not finite if any input is not. */
static float round_block(const float *x, long count, int16_t *out, long stride) {
    int32_t largest = 0; /* the bits of floats without their signs are in the same order, with NaN last */
    for (long k = 0; k < count; k++) {
        int32_t bits;
        memcpy(&bits, x + k, 4);
        largest = (bits &= INT32_MAX) > largest ? bits : largest;
    }
    float peak;
    memcpy(&peak, &largest, 4);
    float factor = peak > 1e-30f ? 32767 / peak : 0;
    int16_t rounded[BLOCK + 1];
    for (long k = 0; k < count; k++) rounded[k] = (int16_t)(int32_t)rintf(x[k] * factor);
    rounded[count] = 0;
    for (long k = 0; k < count; k += 2) memcpy(out + k / 2 * stride, rounded + k, 4);
    return peak / 32767;
}

typedef struct {
    const char *weights;
    const float *scales, *bias;
    long outputs, inputs, weight_bytes;
} Layer;

/* out = x @ weights.T + bias. A row's result does not depend on the other rows, nor on the number of threads. */
void product(const Layer *layer, const float *x, long num_rows, float *out, float *scratch, int threads) {
    const long inputs = layer->inputs, outputs = layer->outputs, is_int = layer->weight_bytes == 1;
    const long steps = is_int ? (inputs + 1) / 2 : inputs, block_steps = is_int ? BLOCK / 2 : BLOCK;
    const long step_bytes = PANEL * (is_int ? 2 : layer->weight_bytes);
    const long blocks = (inputs + BLOCK - 1) / BLOCK, panels = (outputs + PANEL - 1) / PANEL;
    const long tiles = (num_rows + TILE - 1) / TILE, bands = (num_rows + BAND - 1) / BAND;
    float *x_scales = scratch + num_rows * steps; /* [block][row] */
#define FIRST_ROW(tile) ((tile) * num_rows / tiles) /* 16 rows go as 5, 5 and 6: a thin tile is a slow one */

#pragma omp parallel num_threads(threads)
    {
#pragma omp for
        for (long t = 0; t < tiles; t++) {
            const long first = FIRST_ROW(t), rows = FIRST_ROW(t + 1) - first;
            for (long r = 0; r < rows; r++) {
                const float *row = x + (first + r) * inputs;
                float *packed = scratch + first * steps + r;
                for (long k = 0; !is_int && k < inputs; k++) packed[k * rows] = row[k];
                for (long b = 0; is_int && b < blocks; b++)
                    x_scales[b * num_rows + first + r] = round_block(
                        row + b * BLOCK, MIN(BLOCK, inputs - b * BLOCK), (int16_t *)(packed + b * block_steps * rows), 2 * rows);
            }
        }
#pragma omp for schedule(dynamic, 1 + panels / (8 * threads)) nowait
        for (long job = 0; job < bands * panels; job++) {
            const long band = job / panels, panel = job % panels;
            const long first_tile = band * tiles / bands, end_tile = (band + 1) * tiles / bands;
            const long first = FIRST_ROW(first_tile), end = FIRST_ROW(end_tile);
            float sums[(BAND + TILE) * PANEL] __attribute__((aligned(64)));
            for (long r = first; r < end; r++) memcpy(sums + (r - first) * PANEL, layer->bias + panel * PANEL, 4 * PANEL);
            for (long b = 0; b < blocks; b++) {
                Tile tile = {.steps = MIN(block_steps, steps - b * block_steps)};
                tile.weights = layer->weights + (panel * steps + b * block_steps) * step_bytes;
                tile.weight_scales = layer->scales + (panel * blocks + b) * PANEL;
                /* The tiles share the fetching of what comes next, so that memory is busy all the while. */
                tile.ahead_step = (step_bytes + end_tile - first_tile - 1) / (end_tile - first_tile);
                tile.ahead = tile.weights + (end_tile - first_tile > 1 ? block_steps * step_bytes : 2048);
                for (long t = first_tile; t < end_tile; t++, tile.ahead += tile.steps * tile.ahead_step) {
                    const long row = FIRST_ROW(t), rows = FIRST_ROW(t + 1) - row;
                    tile.x = (const char *)(scratch + row * steps + b * block_steps * rows);
                    tile.x_scales = x_scales + b * num_rows + row;
                    tile.sums = sums + (row - first) * PANEL;
                    run_tile(&tile, rows, layer->weight_bytes);
                }
            }
            const long kept = MIN(PANEL, outputs - panel * PANEL);
            for (long r = first; r < end; r++) {
                float *target = out + r * outputs + panel * PANEL, *source = sums + (r - first) * PANEL;
                kept == PANEL ? memcpy(target, source, 4 * PANEL) : memcpy(target, source, 4 * kept);
            }
        }
    }
}

/* Rotate Q and K in place, and cache K and V. Keys are [page][head][dim][PAGE], values [page][head][PAGE][dim]. */
void rotate_and_store(float *fused, long row_stride, long num_rows, const float *turns, long rotary, float *keys,
                      float *values, const int32_t *pages, const int32_t *positions, long heads, long dim, int threads) {
#pragma omp parallel for num_threads(threads) if (num_rows > 4)
    for (long head = 0; head < heads; head++)
        for (long row = 0; row < num_rows; row++) {
            float *q = fused + row * row_stride + head * dim, *k = q + heads * dim, *v = k + heads * dim;
            for (long d = 0; d < rotary; d += 2) {
                const float cos = turns[row * rotary + d], sin = turns[row * rotary + d + 1], q0 = q[d], k0 = k[d];
                q[d] = q0 * cos - q[d + 1] * sin, q[d + 1] = q[d + 1] * cos + q0 * sin;
                k[d] = k0 * cos - k[d + 1] * sin, k[d + 1] = k[d + 1] * cos + k0 * sin;
            }
            const long block = (pages[row] * heads + head) * PAGE * dim, at = positions[row] % PAGE;
            for (long d = 0; d < dim; d++) keys[block + d * PAGE + at] = k[d];
            memcpy(values + block + at * dim, v, 4 * dim);
        }
}

/* Causal attention, a row at a time, with a running softmax over its pages. `owners` gives each row's page table. */
void attend(const float *query, long query_stride, long query_head_stride, float *out, long out_stride, long num_rows,
            const float *keys, const float *values, const int32_t *tables, long table_stride, const int32_t *owners,
            const int32_t *positions, long heads, long key_heads, long dim, float scale, int threads) {
#pragma omp parallel for num_threads(threads) schedule(dynamic, 2)
    for (long job = 0; job < num_rows * heads; job++) {
        const long row = job / heads, head = job % heads, length = positions[row] + 1;
        const int32_t *table = tables + owners[row] * table_stride;
        const float *q = query + row * query_stride + head * query_head_stride;
        float mixed[dim], peak = -INFINITY, total = 0;
        memset(mixed, 0, sizeof mixed);
        for (long start = 0; start < length; start += PAGE) {
            const long count = MIN(PAGE, length - start), key_head = head / (heads / key_heads);
            const long block = (table[start / PAGE] * key_heads + key_head) * PAGE * dim;
            const long next = start + PAGE < length ? (table[start / PAGE + 1] * key_heads + key_head) * PAGE * dim : block;
            floats sums[PAGE / LANES] = {0};
            for (long d = 0; d < dim; d++) {
                for (int line = 0; line < PAGE; line += 16) _mm_prefetch(values + block + d * PAGE + line, _MM_HINT_T0);
                for (int part = 0; part < PAGE / LANES; part++)
                    sums[part] = V(fmadd_ps)(V(set1_ps)(q[d]), V(loadu_ps)(keys + block + d * PAGE + part * LANES), sums[part]);
            }
            float scores[PAGE], new_peak = peak;
            memcpy(scores, sums, sizeof scores);
            for (long t = 0; t < count; t++) new_peak = (scores[t] *= scale) > new_peak ? scores[t] : new_peak;
            const float fade = expf(peak - new_peak);
            peak = new_peak, total *= fade;
            for (long d = 0; d < dim; d++) mixed[d] *= fade;
            for (long t = 0; t < count; t++) {
                /* A smaller weight cannot change a float32 sum, and its products could be slow subnormals. */
                const float weight = scores[t] - peak < -60 ? 0 : expf(scores[t] - peak), *v = values + block + t * dim;
                for (long line = 0; line < dim; line += 16) _mm_prefetch(keys + next + t * dim + line, _MM_HINT_T0);
                total += weight;
                for (long d = 0; d < dim; d++) mixed[d] += weight * v[d];
            }
        }
        for (long d = 0; d < dim; d++) out[row * out_stride + head * dim + d] = mixed[d] / total;
    }
}
