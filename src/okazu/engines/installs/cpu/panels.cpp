// how ggml reaches the kernels in panels-kernels.h and panels-floats.h: as a buffer type for weights

#include "panels.h"

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && defined(__GNUC__)

#include "ggml-cpu.h"
#include "panels-floats.h"
#include "traits.h"

#include <string>
#include <vector>

namespace {

using namespace panels;

// up to this many tokens, each thread quantizes them all for itself, which saves a barrier
constexpr int64_t FEW_TOKENS = 2;

// enough that no thread waits long for the last, and few enough that the prefetching holds
constexpr int64_t CHUNKS_PER_THREAD = 8;

struct format : ggml::cpu::tensor_traits {
    virtual void store(const ggml_tensor * tensor, const void * data) const = 0;
};

const float * row_of(const ggml_tensor * in, int64_t t) {
    const int64_t plane = t/in->ne[1];
    return (const float *) ((const char *) in->data + t%in->ne[1]*in->nb[1] + plane%in->ne[2]*in->nb[2] + plane/in->ne[2]*in->nb[3]);
}

// each thread takes the next chunk that is left, once all have come this far
template <typename Run>
void in_chunks(ggml_compute_params * params, Run run) {
    if (params->ith == 0) {
        ggml_threadpool_chunk_set(params->threadpool, params->nth);
    }
    ggml_barrier(params->threadpool);

    const int64_t chunks = params->nth*CHUNKS_PER_THREAD;
    for (int64_t chunk = params->ith; chunk < chunks; chunk = ggml_threadpool_chunk_add(params->threadpool, 1)) {
        run(chunk, chunks);
    }
}

template <typename F>
struct format_of : format {
    using block = typename F::block;

    static batch batch_of(const ggml_tensor * op) {
        return { ggml_nrows(op->src[1]), op->src[1]->ne[0]/F::VALUES };
    }

    static size_t bytes(const batch & all) {
        return GGML_PAD(all.tokens*all.blocks*sizeof(block), 64);
    }

    void store(const ggml_tensor * tensor, const void * data) const override {
        pack<F>((const uint8_t *) data, (uint8_t *) tensor->data, tensor->ne[1], tensor->ne[0]/F::VALUES);
    }

    bool work_size(int n_threads, const ggml_tensor * op, size_t & size) override {
        const batch all = batch_of(op);
        size = bytes(all)*(all.tokens <= FEW_TOKENS ? n_threads : 1);
        return true;
    }

    bool compute_forward(ggml_compute_params * params, ggml_tensor * op) override {
        const ggml_tensor * w = op->src[0], * in = op->src[1];
        GGML_ASSERT(ggml_is_contiguous(op) && in->type == GGML_TYPE_F32 && in->nb[0] == sizeof(float));

        const batch   all = batch_of(op);
        const int64_t ith = params->ith, nth = params->nth, count = w->ne[1]/LANES;

        const auto row = [in](int64_t t) { return row_of(in, t); };
        const auto run = [&](const block * x, int64_t chunk, int64_t chunks) {
            multiply<F>((const uint8_t *) w->data, chunk*count/chunks, (chunk + 1)*count/chunks, all, x, (float *) op->data, op->ne[0]);
        };

        if (all.tokens <= FEW_TOKENS) {
            auto * x = (block *) ((char *) params->wdata + ith*bytes(all));
            quantize_tile<F>(all, 0, row, x);
            run(x, ith, nth);
            return true;
        }

        auto * x = (block *) params->wdata;
        for (int64_t tile = ith; tile < all.tiles(); tile += nth) {
            quantize_tile<F>(all, tile, row, x);
        }
        in_chunks(params, [&](int64_t chunk, int64_t chunks) { run(x, chunk, chunks); });
        return true;
    }
};

template <typename F>
struct floats_of : format {
    void store(const ggml_tensor * tensor, const void * data) const override {
        pack_floats<F>((const typename F::value *) data, (typename F::value *) tensor->data, tensor->ne[1], tensor->ne[0]);
    }

    bool work_size(int, const ggml_tensor *, size_t & size) override {
        size = 0;
        return true;
    }

    bool compute_forward(ggml_compute_params * params, ggml_tensor * op) override {
        const ggml_tensor * w = op->src[0], * in = op->src[1];
        GGML_ASSERT(ggml_is_contiguous(op) && in->type == GGML_TYPE_F32 && in->nb[0] == sizeof(float));

        thread_local std::vector<const float *> tokens;
        tokens.resize(ggml_nrows(in));
        for (size_t t = 0; t < tokens.size(); ++t) {
            tokens[t] = row_of(in, t);
        }
        const int64_t count = w->ne[1]/PAIR;
        const auto run = [&](int64_t chunk, int64_t chunks) {
            multiply_floats<F>((const uint8_t *) w->data, chunk*count/chunks, (chunk + 1)*count/chunks, tokens.data(), tokens.size(), w->ne[0], (float *) op->data, op->ne[0]);
        };
        if (tokens.size() <= FEW_TOKENS) {
            run(params->ith, params->nth);
        } else {
            in_chunks(params, run);
        }
        return true;
    }
};

format * format_for(const ggml_tensor * w) {
    static format_of<q4_0> for_q4_0;
    static format_of<q8_0> for_q8_0;
    static format_of<q4_K> for_q4_K;
    static format_of<q6_K> for_q6_K;
    static floats_of<f32>  for_f32;
    static floats_of<f16>  for_f16;

    const bool is_float = !ggml_is_quantized(w->type);
    if (ggml_n_dims(w) != 2 || w->ne[1]%(is_float ? PAIR : LANES) != 0 || w->ne[0]%RUN != 0) {
        return nullptr;
    }
    switch (w->type) {
        case GGML_TYPE_Q4_0: return &for_q4_0;
        case GGML_TYPE_Q8_0: return &for_q8_0;
        case GGML_TYPE_Q4_K: return &for_q4_K;
        case GGML_TYPE_Q6_K: return &for_q6_K;
        case GGML_TYPE_F32:  return &for_f32;
        case GGML_TYPE_F16:  return &for_f16;
#ifndef __AVX512BF16__ // which ggml has a kernel for, with twice the products in each instruction
        case GGML_TYPE_BF16: {
            static floats_of<bf16> for_bf16;
            return &for_bf16;
        }
#endif
        default: return nullptr;
    }
}

// Other matrices of floats may be sliced or added too, which this layout cannot take.
bool is_projection(const ggml_tensor * w) {
    const std::string name = ggml_get_name(w->view_src ? w->view_src : w);
    const size_t      at   = name.rfind("blk.", 2); // an image encoder's start with "v."
    const std::string kind = name.substr(at == std::string::npos ? 0 : name.find('.', at + 4) + 1);
    for (const char * each : { "attn_q", "attn_k", "attn_v", "attn_qkv", "attn_output", "attn_out", "ffn_up", "ffn_gate", "ffn_down", "output", "token_embd" }) {
        if (kind == std::string(each) + ".weight") {
            return true;
        }
    }
    return false;
}

bool is_ours(const ggml_tensor * op) {
    return op->op == GGML_OP_MUL_MAT && op->src[0]->buffer && op->src[0]->buffer->buft == ggml_backend_cpu_panels_buffer_type();
}

struct buffer_type : ggml::cpu::extra_buffer_type {
    bool supports_op(ggml_backend_dev_t, const ggml_tensor * op) override {
        if (!is_ours(op) || !format_for(op->src[0])) {
            return false;
        }
        const ggml_tensor * w = op->src[0], * in = op->src[1];
        if (!w->data && !ggml_is_quantized(w->type) && !is_projection(w)) { // it is yet to be loaded
            return false;
        }
        return in->type == GGML_TYPE_F32 && (!in->buffer || ggml_backend_buft_is_host(in->buffer->buft));
    }

    ggml::cpu::tensor_traits * get_tensor_traits(const ggml_tensor * op) override {
        if (!is_ours(op)) {
            return nullptr;
        }
        // a view of whole panels is a matrix in this layout too, and no other view is
        const ggml_tensor * w = op->src[0], * whole = w->view_src ? w->view_src : w;
        GGML_ASSERT(format_for(w) && w->ne[0] == whole->ne[0] && w->nb[1] == whole->nb[1] && w->view_offs%((ggml_is_quantized(w->type) ? LANES : PAIR)*w->nb[1]) == 0);
        return format_for(w);
    }
};

ggml_backend_buffer_t alloc_buffer(ggml_backend_buffer_type_t buft, size_t size) {
    ggml_backend_buffer_t buffer = ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), size);
    if (buffer) {
        buffer->buft             = buft;
        buffer->iface.get_tensor = nullptr;
        buffer->iface.cpy_tensor = nullptr;
        buffer->iface.set_tensor = [](ggml_backend_buffer_t, ggml_tensor * tensor, const void * data, size_t offset, size_t n) {
            GGML_ASSERT(offset == 0 && n == ggml_nbytes(tensor) && format_for(tensor));
            format_for(tensor)->store(tensor, data);
        };
    }
    return buffer;
}

} // namespace

ggml_backend_buffer_type_t ggml_backend_cpu_panels_buffer_type() {
    static buffer_type              context;
    static ggml_backend_buffer_type type = [] {
        ggml_backend_buffer_type made = {};
        made.iface.get_name      = [](ggml_backend_buffer_type_t) { return "CPU_PANELS"; };
        made.iface.get_alignment = [](ggml_backend_buffer_type_t) { return (size_t) 64; };
        made.iface.alloc_buffer  = alloc_buffer;
        made.device              = ggml_backend_reg_dev_get(ggml_backend_cpu_reg(), 0);
        made.context             = (ggml::cpu::extra_buffer_type *) &context;
        return made;
    }();
    return &type;
}

#else

ggml_backend_buffer_type_t ggml_backend_cpu_panels_buffer_type() {
    return nullptr;
}

#endif
