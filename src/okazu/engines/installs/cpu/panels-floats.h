// Arithmetic on floats. In a product, rows of numbers, each a broadcast operand, meet rows of vectors.
#pragma once

#include "panels-kernels.h"

namespace panels {

constexpr int ROWS = 6; // at two vectors each, their sums fit in the registers

// for x up to 0; exactly 1 at 0, and exactly 0 far below
PANELS_INLINE vf exp_below(vf x) {
    constexpr float ROUNDER = 12582912; // adding it leaves a whole number in the low bits
    const vf shifted = x*1.44269504f + ROUNDER, whole = shifted - ROUNDER;
    const vf r       = x - whole*0.693359375f + whole*2.12194440e-4f;
    const vf series  = 1 + r*(1 + r*(1/2.0f + r*(1/6.0f + r*(1/24.0f + r*(1/120.0f + r*(1/720.0f))))));
    return x < -80 ? vf{} : series*(vf) (((vu) shifted + 127) << 23);
}

// x*(1 + tanh(u))/2, which is x times the sigmoid of 2u
PANELS_INLINE vf gelu(vf x) {
    const vf twice = 1.59576912f*x*(1 + 0.044715f*x*x), small = exp_below(twice < 0 ? twice : -twice);
    return x*(twice < 0 ? small : vf{} + 1)/(1 + small);
}

// sums[t*width + i] += a[t*stride + k]*b[k*width + i] for each k in order, for W vectors i
template <int N, int W>
PANELS_INLINE void add_columns(const float * a, int64_t stride, const vf * b, int64_t depth, int64_t width, vf * sums) {
    vf total[N][W];
    PANELS_EACH(t, N) { PANELS_EACH(i, W) { total[t][i] = sums[t*width + i]; } }
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < depth; ++k) {
        PANELS_EACH(t, N) { PANELS_EACH(i, W) { total[t][i] = fused(b[k*width + i], a[t*stride + k], total[t][i]); } }
    }
    PANELS_EACH(t, N) { PANELS_EACH(i, W) { sums[t*width + i] = total[t][i]; } }
}

template <int N>
__attribute__((noinline))
void add_products(const float * a, int64_t stride, const vf * b, int64_t depth, int64_t width, vf * sums) {
    constexpr int W = 2*N <= ROWS ? 4 : 2;
    int64_t i = 0;
    for (; i + W <= width; i += W) { add_columns<N, W>(a, stride, b + i, depth, width, sums + i); }
    for (; i < width; ++i)         { add_columns<N, 1>(a, stride, b + i, depth, width, sums + i); }
}

//
// unquantized weights
//
// A panel holds PAIR rows, with the values of each column side by side. `place` says where among
// them a row's goes, and `column` reads them as two vectors. The tokens are read as they are.
//

constexpr int PAIR = 2*LANES;

struct f32 {
    using value = float;
    static int place(int row) { return row; }
    static PANELS_INLINE void column(const uint8_t * p, vf * w) { w[0] = (vf) load(p, 0); w[1] = (vf) load(p, 1); }
};

struct f16 {
    using value = uint16_t;
    static int place(int row) { return row; }
    static PANELS_INLINE void column(const uint8_t * p, vf * w) { w[0] = halves(p); w[1] = halves(p + 2*LANES); }
};

struct bf16 {
    using value = uint16_t;
    static int place(int row) { return row%LANES*2 + row/LANES; }
    static PANELS_INLINE void column(const uint8_t * p, vf * w) {
        const vi both = load(p, 0);
        w[0] = (vf) ((vu) both << 16);
        w[1] = (vf) bits(both, 0, 0xffff0000);
    }
};

constexpr int RUN = 8; // a row's length is a multiple of this

// `rows` is a multiple of PAIR
template <typename F>
void pack_floats(const typename F::value * from, typename F::value * to, int64_t rows, int64_t values) {
    for (int64_t first = 0; first < rows; first += PAIR) {
        for (int64_t start = 0; start < values; start += RUN) {
            for (int row = 0; row < PAIR; ++row) {
                PANELS_EACH(k, RUN) { to[first*values + (start + k)*PAIR + F::place(row)] = from[(first + row)*values + start + k]; }
            }
        }
    }
}

template <typename F, int N>
__attribute__((noinline))
void multiply_float_tile(const uint8_t * panel, const float * const * tokens, int64_t values, int width, ahead later, float * out, int64_t stride) {
    if constexpr (N > 1) {
        if (width < N) {
            return multiply_float_tile<F, N - 1>(panel, tokens, values, width, later, out, stride);
        }
    }
    const float * x[N];
    PANELS_EACH(t, N) { x[t] = tokens[t]; }

    vf total[N][2] = {};
    for (int64_t start = 0; start < values; start += RUN) {
        later.fetch();
        PANELS_EACH(k, RUN) {
            vf w[2];
            F::column(panel + (start + k)*PAIR*sizeof(typename F::value), w);
            PANELS_EACH(t, N) { PANELS_EACH(i, 2) { total[t][i] = fused(w[i], x[t][start + k], total[t][i]); } }
        }
    }
    PANELS_EACH(t, N) { PANELS_EACH(i, 2) { const vf sum = total[t][i]; memcpy(out + t*stride + i*LANES, &sum, VECTOR); } }
}

// out[token*stride + row], for the rows of the panels [first, last)
template <typename F>
void multiply_floats(const uint8_t * weights, int64_t first, int64_t last, const float * const * tokens, int64_t count, int64_t values, float * out, int64_t stride) {
    constexpr int64_t COLUMN = PAIR*sizeof(typename F::value);

    const int64_t size = values*COLUMN, tiles = (count + ROWS - 1)/ROWS;
    for (int64_t index = first; index < last; ++index) {
        const uint8_t * panel = weights + index*size;
        for (int64_t tile = 0; tile < tiles; ++tile) {
            const int64_t start = tile*count/tiles, end = (tile + 1)*count/tiles;
            const ahead   later = { panel + (tiles == 1 ? NEAR : size + tile*size/tiles), (int) ((RUN*COLUMN + tiles - 1)/tiles) };
            multiply_float_tile<F, ROWS>(panel, tokens + start, values, end - start, later, out + start*stride + index*PAIR, stride);
        }
    }
}

} // namespace panels
