// Products of floats: rows of numbers, each a broadcast operand, times rows of vectors.
#pragma once

#include "panels-kernels.h"

namespace panels {

constexpr int ROWS = 6; // at two vectors each, their sums fit in the registers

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

} // namespace panels
