// Fused float32 kernels for the CPU. kernels.py holds a plain PyTorch twin of each.
//
// Every row is computed in the same order whatever else is in the batch, so a seeded reply does not depend on its
// neighbours. Tensors are contiguous, and every row's length is a multiple of LANES.

#include <math.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

#ifdef __AVX512F__
#define LANES 16
#else
#define LANES 8
#endif

typedef float vec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ivec __attribute__((vector_size(4 * LANES), aligned(4)));
typedef float vec4 __attribute__((vector_size(16), aligned(4)));

#define AT(pointer) (*(vec *)(pointer))
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 8")
#define MIN(a, b) ((a) < (b) ? (a) : (b))
#define THREADED 16384  // elements below which waking the other threads costs more than it saves

int64_t lanes(void) { return LANES; }

// A vector that stays in a register. Left alone, the compiler loads it again for each use, and loads are the limit.
INLINE vec held(const float *pointer) {
    vec v = AT(pointer);
#ifdef __AVX2__
    __asm__ volatile("" : "+x"(v));
#endif
    return v;
}

INLINE vec4 fold(vec v) {
    union { vec whole; vec4 parts[LANES / 4]; } u = {v};
    vec4 sum = u.parts[0];
    UNROLL for (int i = 1; i < LANES / 4; i++) sum += u.parts[i];
    return sum;
}

INLINE float total(vec v) {
    vec4 sum = fold(v);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// The totals of four vectors at once, by transposing them.
INLINE vec4 totals(vec a, vec b, vec c, vec d) {
    vec4 p = fold(a), q = fold(b), r = fold(c), s = fold(d);
    vec4 pq = (vec4){p[0], q[0], p[1], q[1]} + (vec4){p[2], q[2], p[3], q[3]};
    vec4 rs = (vec4){r[0], s[0], r[1], s[1]} + (vec4){r[2], s[2], r[3], s[3]};
    return (vec4){pq[0], pq[1], rs[0], rs[1]} + (vec4){pq[2], pq[3], rs[2], rs[3]};
}

INLINE vec choose(ivec mask, vec yes, vec no) { return (vec)((mask & (ivec)yes) | (~mask & (ivec)no)); }

// exp(x) = 2^n exp(r) with |r| <= ln(2)/2, where a Taylor series reaches float32's precision.
// Arguments stop at ±60, which keeps later products away from slow subnormal numbers.
INLINE vec vexp(vec x) {
    const vec limit = (vec){0} + 60.0f;
    x = choose(x < -limit, -limit, choose(x > limit, limit, x));
    ivec exponent = __builtin_convertvector(x * 1.44269504f + 127.5f, ivec);
    vec n = __builtin_convertvector(exponent - 127, vec);
    vec r = x - n * 0.693359375f + n * 2.12194440e-4f;
    vec series = r * (1.0f / 5040) + 1.0f / 720;
    series = ((((series * r + 1.0f / 120) * r + 1.0f / 24) * r + 1.0f / 6) * r + 0.5f) * r + 1.0f;
    return (series * r + 1.0f) * (vec)(exponent << 23);
}

// ---- out[rows, outputs] = x[rows, width] weight[outputs, width]^T, with outputs a multiple of 4

// Four outputs of up to three rows: twelve sums, which with their operands fill AVX2's sixteen registers.
INLINE void tile(const float *x, const float *weight, float *out, const int rows, int64_t outputs, int64_t width,
                 const float *ahead, int64_t pace) {
    vec sums[3][4] = {0};
    for (int64_t k = 0; k < width; k += LANES, ahead += pace) {
        __builtin_prefetch(ahead, 0, 2);
        if (rows < 3) __builtin_prefetch(ahead + 16, 0, 2);
        vec in[3];
        UNROLL for (int r = 0; r < rows; r++) in[r] = held(x + r * width + k);
        UNROLL for (int c = 0; c < 4; c++) {
            vec w = held(weight + c * width + k);
            UNROLL for (int r = 0; r < rows; r++) sums[r][c] += in[r] * w;
        }
    }
    UNROLL for (int r = 0; r < rows; r++)
        *(vec4 *)(out + r * outputs) = totals(sums[r][0], sums[r][1], sums[r][2], sums[r][3]);
}

// Decoding reads each weight once from memory. The next weights are fetched at an even pace while these are used,
// so a step costs the longer of its reading and its arithmetic, not their sum, and nothing has to be repacked.
void linear(const float *x, const float *weight, float *out, int64_t rows, int64_t outputs, int64_t width) {
    const int64_t block = 3 * (16384 / width + 8);  // rows that stay in the L2 cache
#pragma omp parallel
    for (int64_t first = 0; first < rows; first += block) {
        const int64_t last = MIN(first + block, rows), tiles = (last - first + 2) / 3;
        const int64_t pace = (4 * LANES + tiles - 1) / tiles;
#pragma omp for schedule(static) nowait
        for (int64_t c = 0; c < outputs; c += 4) {
            const float *w = weight + c * width, *ahead = w + 8 * width;
            int64_t r = first;
            for (; r + 3 <= last; r += 3, ahead += pace * (width / LANES))
                tile(x + r * width, w, out + r * outputs + c, 3, outputs, width, ahead, pace);
            if (last - r == 2) tile(x + r * width, w, out + r * outputs + c, 2, outputs, width, ahead, pace);
            if (last - r == 1) tile(x + r * width, w, out + r * outputs + c, 1, outputs, width, ahead, pace);
        }
    }
}

// ---- RMSNorm

INLINE float inverse_rms(const float *x, int64_t width, float eps) {
    vec squares = {0};
    for (int64_t k = 0; k < width; k += LANES) squares += AT(x + k) * AT(x + k);
    return 1.0f / sqrtf(total(squares) / width + eps);
}

void rms_norm(const float *x, const float *weight, float *out, int64_t rows, int64_t width, double eps) {
#pragma omp parallel for if (rows * width > THREADED)
    for (int64_t at = 0; at < rows * width; at += width) {
        const float scale = inverse_rms(x + at, width, eps);
        for (int64_t k = 0; k < width; k += LANES) AT(out + at + k) = AT(x + at + k) * scale * AT(weight + k);
    }
}

// Each run of 64 rows adds to a row of `dweight` of its own, so the sum's order does not depend on the threads.
void rms_norm_backward(const float *dout, const float *x, const float *weight, float *dx, float *dweight,
                       int64_t rows, int64_t width, double eps) {
#pragma omp parallel for if (rows * width > THREADED)
    for (int64_t run = 0; run < (rows + 63) / 64; run++)
        for (int64_t at = run * 64 * width; at < MIN(run * 64 + 64, rows) * width; at += width) {
            const float scale = inverse_rms(x + at, width, eps);
            vec along = {0};
            for (int64_t k = 0; k < width; k += LANES) {
                vec product = AT(dout + at + k) * AT(x + at + k) * scale;
                AT(dweight + run * width + k) += product;
                along += product * AT(weight + k);
            }
            const float radial = total(along) * scale / width;
            for (int64_t k = 0; k < width; k += LANES)
                AT(dx + at + k) = (AT(dout + at + k) * AT(weight + k) - AT(x + at + k) * radial) * scale;
        }
}

// ---- Rotary embedding of x[rows, heads, 2 half] by cos, sin[rows, half]. A direction of -1 is the backward pass.

void rope(const float *x, const float *cos, const float *sin, float *out, int64_t rows, int64_t heads, int64_t half,
          double direction) {
#pragma omp parallel for if (rows * heads * half > THREADED)
    for (int64_t row = 0; row < rows; row++)
        for (int64_t at = row * heads * 2 * half; at < (row + 1) * heads * 2 * half; at += 2 * half)
            for (int64_t k = 0; k < half; k += LANES) {
                vec c = AT(cos + row * half + k), s = AT(sin + row * half + k) * (float)direction;
                vec low = AT(x + at + k), high = AT(x + at + half + k);
                AT(out + at + k) = low * c - high * s;
                AT(out + at + half + k) = high * c + low * s;
            }
}

// ---- SwiGLU

void swiglu(const float *gate, const float *up, float *out, int64_t count) {
#pragma omp parallel for if (count > THREADED)
    for (int64_t i = 0; i < count; i += LANES) AT(out + i) = AT(gate + i) * AT(up + i) / (1.0f + vexp(-AT(gate + i)));
}

void swiglu_backward(const float *dout, const float *gate, const float *up, float *dgate, float *dup, int64_t count) {
#pragma omp parallel for if (count > THREADED)
    for (int64_t i = 0; i < count; i += LANES) {
        vec sigmoid = 1.0f / (1.0f + vexp(-AT(gate + i))), silu = AT(gate + i) * sigmoid;
        AT(dgate + i) = AT(dout + i) * AT(up + i) * (sigmoid + silu * (1.0f - sigmoid));
        AT(dup + i) = AT(dout + i) * silu;
    }
}

// ---- Attention over the cache, in place: no key or value is copied

// The scores of up to three query heads that share a key head, four keys at a time.
INLINE void score(const float *query, const float *keys, const int64_t *slots, int64_t count, int64_t width,
                  float scale, float *scores, int64_t stride, const int heads) {
    for (int64_t j = 0; j < count; j += 4) {
        const float *key[4];
        UNROLL for (int c = 0; c < 4; c++) key[c] = keys + slots[MIN(j + c, count - 1)] * width;
        vec sums[3][4] = {0};
        for (int64_t k = 0; k < width; k += LANES) {
            vec in[3];
            UNROLL for (int h = 0; h < heads; h++) in[h] = held(query + h * width + k);
            UNROLL for (int c = 0; c < 4; c++) {
                __builtin_prefetch(keys + slots[MIN(j + c + 12, count - 1)] * width + k);
                vec part = held(key[c] + k);
                UNROLL for (int h = 0; h < heads; h++) sums[h][c] += in[h] * part;
            }
        }
        UNROLL for (int h = 0; h < heads; h++)
            *(vec4 *)(scores + h * stride + j) = totals(sums[h][0], sums[h][1], sums[h][2], sums[h][3]) * scale;
    }
}

INLINE void softmax(float *scores, int64_t count) {
    for (int64_t j = count; j % LANES; j++) scores[j] = -INFINITY;
    vec tops = AT(scores), sums = {0};
    for (int64_t j = LANES; j < count; j += LANES) tops = choose(AT(scores + j) > tops, AT(scores + j), tops);
    float top = tops[0];
    for (int i = 1; i < LANES; i++) top = tops[i] > top ? tops[i] : top;
    for (int64_t j = 0; j < count; j += LANES) sums += AT(scores + j) = vexp(AT(scores + j) - top);
    const float inverse = 1.0f / total(sums);
    for (int64_t j = 0; j < count; j += LANES) AT(scores + j) *= inverse;
}

// `span` vectors of each head's weighted sum of values.
INLINE void blend(const float *weights, int64_t stride, const float *values, const int64_t *slots, int64_t count,
                  int64_t width, float *out, const int heads, const int span) {
    vec sums[3][4] = {0};
    for (int64_t j = 0; j < count; j++) {
        const float *value = values + slots[j] * width, *ahead = values + slots[MIN(j + 12, count - 1)] * width;
        UNROLL for (int c = 0; c < span; c += 2) __builtin_prefetch(ahead + c * LANES);
        UNROLL for (int h = 0; h < heads; h++)
            UNROLL for (int c = 0; c < span; c++) sums[h][c] += weights[h * stride + j] * AT(value + c * LANES);
    }
    UNROLL for (int h = 0; h < heads; h++)
        UNROLL for (int c = 0; c < span; c++) AT(out + h * width + c * LANES) = sums[h][c];
}

INLINE void attend(const float *query, const float *keys, const float *values, const int64_t *slots, int64_t count,
                   int64_t width, float scale, float *scores, int64_t stride, float *out, const int heads) {
    score(query, keys, slots, count, width, scale, scores, stride, heads);
    for (int h = 0; h < heads; h++) softmax(scores + h * stride, count);
    int64_t k = 0;
    for (; k + 4 * LANES <= width; k += 4 * LANES)
        blend(scores, stride, values + k, slots, count, width, out + k, heads, 4);
    for (; k < width; k += LANES) blend(scores, stride, values + k, slots, count, width, out + k, heads, 1);
}

// Row r of query[rows, key_heads * group, width] attends to the slots table[starts[r]] to table[starts[r] +
// positions[r]] of keys, values[key_heads, capacity, width], or to the last `window` of them if that is not 0.
void cache_attention(const float *query, const float *keys, const float *values, const int64_t *table,
                     const int64_t *starts, const int64_t *positions, float *out, int64_t rows, int64_t key_heads,
                     int64_t group, int64_t width, int64_t capacity, int64_t window, double scale) {
    int64_t stride = 0;
    for (int64_t r = 0; r < rows; r++) stride = positions[r] > stride ? positions[r] : stride;
    stride += 2 * LANES;
#pragma omp parallel
    {
        float *scores = malloc(3 * stride * sizeof(float));
        // Neighbouring rows share a prefix, which then stays in the processor's cache.
#pragma omp for collapse(2) schedule(guided)
        for (int64_t head = 0; head < key_heads; head++)
            for (int64_t r = 0; r < rows; r++) {
                const int64_t count = window ? MIN(window, positions[r] + 1) : positions[r] + 1;
                const int64_t *slots = table + starts[r] + positions[r] + 1 - count;
                const float *k = keys + head * capacity * width, *v = values + head * capacity * width;
                for (int64_t h = 0; h < group; h += 3) {
                    const int64_t at = ((r * key_heads + head) * group + h) * width;
                    if (group - h >= 3) attend(query + at, k, v, slots, count, width, scale, scores, stride, out + at, 3);
                    if (group - h == 2) attend(query + at, k, v, slots, count, width, scale, scores, stride, out + at, 2);
                    if (group - h == 1) attend(query + at, k, v, slots, count, width, scale, scores, stride, out + at, 1);
                }
            }
        free(scores);
    }
}
