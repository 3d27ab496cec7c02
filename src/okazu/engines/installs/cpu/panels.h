#pragma once

#include "ggml-backend.h"

// the buffer type whose weights are stored for panels-kernels.h, or null if this build cannot run them
ggml_backend_buffer_type_t ggml_backend_cpu_panels_buffer_type();
