#pragma once

#ifdef __cplusplus
extern "C" {
#endif

// ggml's GELU for as many of the first values as fill whole vectors; return how many that is
int ggml_cpu_gelu(int n, float * y, const float * x);

#ifdef __cplusplus
}
#endif
