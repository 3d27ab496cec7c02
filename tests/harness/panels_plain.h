// In the place of panels-x86.h: AVX-512 VNNI's few instructions in plain C++, for any x86 CPU.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace panels {

constexpr int  LANES = 16, TILE = 8;
constexpr bool FUSED = true;

typedef int32_t vi  __attribute__((vector_size(4*LANES)));
typedef float   vf  __attribute__((vector_size(4*LANES)));
typedef int32_t i32 __attribute__((may_alias));

__attribute__((noinline)) inline vi dot(vi sum, vi w, const int8_t * x) {
    for (int i = 0; i < 4*LANES; ++i) {
        sum[i/4] += (uint8_t) (w[i/4] >> i%4*8)*x[i%4];
    }
    return sum;
}

__attribute__((noinline)) inline vi pairs(vi a, vi b) {
    for (int i = 0; i < LANES; ++i) {
        a[i] = (int16_t) a[i]*(int16_t) b[i] + (a[i] >> 16)*(b[i] >> 16);
    }
    return a;
}

__attribute__((noinline)) inline vf halves(const uint8_t * p) {
    vf out;
    for (int i = 0; i < LANES; ++i) {
        out[i] = _cvtsh_ss(p[2*i] | p[2*i + 1] << 8);
    }
    return out;
}

inline vf fused(vf a, float b, vf sum) {
    for (int i = 0; i < LANES; ++i) {
        sum[i] = __builtin_fmaf(a[i], b, sum[i]);
    }
    return sum;
}

} // namespace panels
