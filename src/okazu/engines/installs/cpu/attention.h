#pragma once

#include "ggml.h"

#ifdef __cplusplus
extern "C" {
#endif

struct ggml_compute_params;

// whether we have a kernel for this CPU, and for heads of this size
bool ggml_cpu_attention_fits(int64_t head_size);

// Compute a GGML_OP_FLASH_ATTN_EXT, or return false where it is left to ggml.
// With a src[5], each token reads the stream that holds the cell which src[5] gives for it.
bool ggml_cpu_attention(const struct ggml_compute_params * params, struct ggml_tensor * op);

#ifdef __cplusplus
}
#endif
