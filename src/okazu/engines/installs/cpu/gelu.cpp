// ggml looks each value up in a table, which takes a tenth of a small encoder's time

#include "gelu.h"

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && defined(__GNUC__)

#include "panels-floats.h"

int ggml_cpu_gelu(int n, float * y, const float * x) {
    using namespace panels;

    int i = 0;
    for (; i + LANES <= n; i += LANES) {
        const vf out = gelu((vf) load((const uint8_t *) (x + i), 0));
        memcpy(y + i, &out, VECTOR);
    }
    return i;
}

#else

int ggml_cpu_gelu(int, float *, const float *) {
    return 0;
}

#endif
