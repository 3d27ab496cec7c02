// Prints what all cores together can do in a second: 8-bit products, and bytes read from memory.
#include <immintrin.h>
#include <omp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>

#ifdef __AVX512VNNI__
typedef __m512i vector;
#define DOT(sum, a, b) _mm512_dpbusd_epi32(sum, a, b)
#elif defined(__AVXVNNI__)
typedef __m256i vector;
#define DOT(sum, a, b) _mm256_dpbusd_avx_epi32(sum, a, b)
#else
typedef __m256i vector;
#define DOT(sum, a, b) _mm256_add_epi16(sum, _mm256_maddubs_epi16(a, b))
#endif

enum { SUMS = 12, STEPS = 20000000, BYTES = 1 << 30, STREAMS = 2 };

static double products(void) {
    const double began = omp_get_wtime();
#pragma omp parallel
    {
        vector sums[SUMS] = {0}, a = {0};
        for (long step = 0; step < STEPS; ++step) {
#pragma GCC unroll 12
            for (int i = 0; i < SUMS; ++i) {
                __asm__ volatile("" : "+v"(a), "+v"(sums[i]));
                sums[i] = DOT(sums[i], a, a);
            }
        }
    }
    return (double) omp_get_max_threads()*STEPS*SUMS*sizeof(vector)/(omp_get_wtime() - began);
}

static double bytes(const vector * data) {
    const long   count = BYTES/sizeof(vector)/STREAMS;
    const double began = omp_get_wtime();
#pragma omp parallel for
    for (long i = 0; i < count; ++i) {
        for (int stream = 0; stream < STREAMS; ++stream) {
            __builtin_prefetch((const char *) &data[stream*count + i] + 1024);
            __asm__ volatile("" : : "v"(data[stream*count + i]));
        }
    }
    return BYTES/(omp_get_wtime() - began);
}

int main(void) {
    vector * data = aligned_alloc(1 << 21, BYTES);
    madvise(data, BYTES, MADV_HUGEPAGE);
    memset(data, 1, BYTES);
    double best[2] = {0};
    for (int round = 0; round < 8; ++round) {
        const double found[2] = { products(), bytes(data) };
        for (int i = 0; i < 2; ++i) {
            best[i] = found[i] > best[i] ? found[i] : best[i];
        }
    }
    printf("%g %g\n", best[0], best[1]);
}
