#include "clip-lora.h"

#include <numeric>
#include <stdexcept>

clip_lora::clip_lora(const std::string & path, ggml_backend_t backend) {
    ggml_context * tensors = nullptr;
    if (!gguf_context_ptr(gguf_init_from_file(path.c_str(), { false, &tensors }))) {
        throw std::runtime_error("cannot read " + path);
    }
    file.reset(tensors);

    for (ggml_tensor * a = ggml_get_first_tensor(tensors); a; a = ggml_get_next_tensor(tensors, a)) {
        const std::string name = a->name, weight = name.substr(0, name.rfind('.'));
        if (name != weight + ".lora_a") {
            continue;
        }
        ggml_tensor * b = ggml_get_tensor(tensors, (weight + ".lora_b").c_str());
        if (!b || a->type != GGML_TYPE_F32 || b->type != GGML_TYPE_F32 || a->ne[1] != b->ne[0]) {
            throw std::runtime_error("the LoRA on " + weight + " is no pair of F32 matrices");
        }
        by_weight[weight].a = a;
        by_weight[weight].b = b;
    }

    ggml_backend_reg_t reg = ggml_backend_dev_backend_reg(ggml_backend_get_device(backend));
    if ((op = (ggml_custom_op_t) ggml_backend_reg_get_proc_address(reg, GGML_LORA_OP_NAME))) {
        for (auto & each : by_weight) {
            pack(each.second);
        }
    } else {
        upload(backend);
    }
}

void clip_lora::pack(pair & each) {
    const int64_t rank = each.b->ne[0], outputs = each.b->ne[1];
    const float * b    = (const float *) each.b->data;

    each.panels.resize(GGML_PAD(outputs, GGML_LORA_PANEL)*rank);
    for (int64_t i = 0; i < outputs; ++i) {
        float * column = each.panels.data() + (i - i%GGML_LORA_PANEL)*rank + i%GGML_LORA_PANEL;
        for (int64_t r = 0; r < rank; ++r) {
            column[r*GGML_LORA_PANEL] = b[i*rank + r];
        }
    }
    each.packed.data = each.panels.data();
}

void clip_lora::upload(ggml_backend_t backend) {
    on_device.reset(ggml_init({ (2*by_weight.size() + 1)*ggml_tensor_overhead(), nullptr, true }));

    std::map<ggml_tensor *, const void *> copies;
    for (auto & each : by_weight) {
        for (ggml_tensor ** side : { &each.second.a, &each.second.b }) {
            const void * data = (*side)->data;
            *side = ggml_dup_tensor(on_device.get(), *side);
            copies[*side] = data;
        }
    }
    buffer.reset(ggml_backend_alloc_ctx_tensors(on_device.get(), backend));
    if (!buffer) {
        throw std::runtime_error("the device has no room for the encoder's LoRA");
    }
    ggml_backend_buffer_set_usage(buffer.get(), GGML_BACKEND_BUFFER_USAGE_WEIGHTS);
    for (const auto & [tensor, data] : copies) {
        ggml_backend_tensor_set(tensor, data, 0, ggml_nbytes(tensor));
    }
}

ggml_tensor * clip_lora::add(ggml_context * graph, const ggml_tensor * w, ggml_tensor * x, ggml_tensor * out) {
    const auto found = by_weight.find(w->name);
    if (found == by_weight.end()) {
        return out;
    }
    pair & each = found->second;
    if (each.a->ne[0] != w->ne[0] || each.b->ne[1] != w->ne[1]) {
        throw std::runtime_error("the LoRA on " + found->first + " has another shape than the weight");
    }
    each.is_used = true;
    if (!op) {
        return ggml_add(graph, out, ggml_mul_mat(graph, each.b, ggml_mul_mat(graph, each.a, x)));
    }

    each.rows.resize(ggml_nrows(x));
    std::iota(each.rows.begin(), each.rows.end(), 0);
    each.group  = { each.a, &each.packed, 1.0f, each.rows.data(), (int32_t) each.rows.size() };
    each.params = { &each.group, 1 };

    x = ggml_is_contiguous(x) ? x : ggml_cont(graph, x);
    return ggml_custom_inplace(graph, out, &x, 1, op, GGML_N_TASKS_MAX, &each.params);
}

void clip_lora::check_used() const {
    for (const auto & [weight, each] : by_weight) {
        if (!each.is_used) {
            throw std::runtime_error("the encoder has no " + weight + " for the adapter's LoRA");
        }
    }
}
