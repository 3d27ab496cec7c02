// The matrices of the encoder's layers go to the buffer type of ggml-cpu/panels.cpp, where it takes them.
#pragma once

#include "ggml-alloc.h"
#include "ggml-cpp.h"
#include "ggml-cpu.h"

#include <cstring>
#include <stdexcept>
#include <vector>

static ggml_backend_buffer_type_t clip_panels_type(ggml_backend_dev_t device) {
    const auto extras = (ggml_backend_dev_get_extra_bufts_t)
        ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(device), "ggml_backend_dev_get_extra_bufts");

    for (auto * each = extras ? extras(device) : nullptr; each && *each; ++each) {
        if (strcmp(ggml_backend_buft_name(*each), "CPU_PANELS") == 0) {
            return *each;
        }
    }
    return nullptr;
}

// Null if it takes none. The other tensors stay without memory.
static ggml_backend_buffer_t clip_panels_alloc(ggml_context * weights, ggml_backend_t backend) {
    ggml_backend_dev_t         device = ggml_backend_get_device(backend);
    ggml_backend_buffer_type_t type   = clip_panels_type(device);
    if (!type) {
        return nullptr;
    }

    const ggml_backend_buffer_ptr trial(ggml_backend_buft_alloc_buffer(type, 0));
    std::vector<ggml_tensor *>    taken;
    size_t                        size = 0;
    for (ggml_tensor * w = ggml_get_first_tensor(weights); w; w = ggml_get_next_tensor(weights, w)) {
        if (strncmp(w->name, "v.blk.", 6) != 0 || ggml_n_dims(w) != 2) {
            continue;
        }
        const ggml_context_ptr scratch(ggml_init({ 2*ggml_tensor_overhead(), nullptr, true }));
        ggml_tensor * in = ggml_new_tensor_2d(scratch.get(), GGML_TYPE_F32, w->ne[0], 64);

        w->buffer = trial.get();
        if (ggml_backend_dev_supports_op(device, ggml_mul_mat(scratch.get(), w, in))) {
            taken.push_back(w);
            size += GGML_PAD(ggml_nbytes(w), ggml_backend_buft_get_alignment(type));
        }
        w->buffer = nullptr;
    }
    if (taken.empty()) {
        return nullptr;
    }

    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(type, size);
    if (!buffer) {
        throw std::runtime_error("there is no memory for the image encoder");
    }
    ggml_backend_buffer_set_usage(buffer, GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    ggml_tallocr places = ggml_tallocr_new(buffer);
    for (ggml_tensor * w : taken) {
        ggml_tallocr_alloc(&places, w);
    }
    return buffer;
}
