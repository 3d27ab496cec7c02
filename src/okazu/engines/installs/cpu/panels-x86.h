// the few instructions that the kernels in panels-kernels.h cannot spell as plain vector arithmetic
#pragma once

#include <immintrin.h>

#include <cstdint>

namespace panels {

#if defined(__AVX512VNNI__) && defined(__AVX512BW__)
constexpr int  LANES = 16;
constexpr int  TILE  = 8;
constexpr bool FUSED = true;
#else
constexpr int LANES = 8; // the rows of a panel
constexpr int TILE  = 4; // the tokens whose sums fit in the registers
#ifdef __AVXVNNI__
constexpr bool FUSED = true;
#else
constexpr bool FUSED = false;
#endif
#endif

typedef int32_t vi  __attribute__((vector_size(4*LANES)));
typedef float   vf  __attribute__((vector_size(4*LANES)));
typedef int32_t i32 __attribute__((may_alias));

// dot:    add each lane's 4 unsigned bytes times the 4 signed bytes at `x`
//         if FUSED, a lane has one sum of 32 bits, and otherwise two of 16, each for two bytes
// pairs:  each lane's 2 signed halves times those of the other, added up
// halves: LANES half-precision floats
// fused:  a*b + sum, rounded once
#if defined(__AVX512VNNI__) && defined(__AVX512BW__)
inline vi dot(vi sum, vi w, const int8_t * x) {
    // with the intrinsic, GCC 12 copies the sum to another register and back
    __asm__("vpdpbusd %2%{1to16%},%1,%0" : "+v"(sum) : "v"(w), "m"(*(const i32 *) x));
    return sum;
}
inline vi pairs(vi a, vi b)       { return (vi) _mm512_madd_epi16((__m512i) a, (__m512i) b); }
inline vf halves(const uint8_t * p) { return (vf) _mm512_cvtph_ps(_mm256_loadu_si256((const __m256i *) p)); }
inline vf fused(vf a, float b, vf sum) { return (vf) _mm512_fmadd_ps((__m512) a, _mm512_set1_ps(b), (__m512) sum); }
#else
inline vi dot(vi sum, vi w, const int8_t * x) {
    const __m256i each = _mm256_set1_epi32(*(const i32 *) x);
#ifdef __AVXVNNI__
    return (vi) _mm256_dpbusd_avx_epi32((__m256i) sum, (__m256i) w, each);
#else
    sum = (vi) _mm256_add_epi16((__m256i) sum, _mm256_maddubs_epi16((__m256i) w, each));
    __asm__("" : "+x"(sum)); // or the compiler puts off the additions, and runs out of registers
    return sum;
#endif
}
inline vi pairs(vi a, vi b)       { return (vi) _mm256_madd_epi16((__m256i) a, (__m256i) b); }
inline vf halves(const uint8_t * p) { return (vf) _mm256_cvtph_ps(_mm_loadu_si128((const __m128i *) p)); }
inline vf fused(vf a, float b, vf sum) { return (vf) _mm256_fmadd_ps((__m256) a, _mm256_set1_ps(b), (__m256) sum); }
#endif

} // namespace panels
