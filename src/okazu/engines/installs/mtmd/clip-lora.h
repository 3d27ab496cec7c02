// An adapter's LoRA on the image encoder and the connector.
//
// Its file has WEIGHT.lora_a and WEIGHT.lora_b in F32, at a scale of 1, for weights of the encoder.
#pragma once

#include "ggml-cpp.h"
#include "ggml-lora.h"

#include <map>
#include <string>
#include <vector>

class clip_lora {
public:
    // for an encoder that runs on this backend; it throws if the file cannot be read
    clip_lora(const std::string & path, ggml_backend_t backend);

    // `out` is the product of `w` and `x`. A graph may use each weight once.
    ggml_tensor * add(ggml_context * graph, const ggml_tensor * w, ggml_tensor * x, ggml_tensor * out);

    // it throws if a pair has found no weight, since the adapter would then be applied in part
    void check_used() const;

private:
    struct pair {
        ggml_tensor * a = nullptr, * b = nullptr;
        bool          is_used = false;

        // for the op of ggml-lora.h
        std::vector<float>   panels;
        std::vector<int32_t> rows;
        ggml_tensor          packed = {};
        ggml_lora_group      group  = {};
        ggml_lora_params     params = {};
    };

    void pack(pair & each);
    void upload(ggml_backend_t backend);

    std::map<std::string, pair> by_weight;
    ggml_custom_op_t            op = nullptr; // only a CPU has it
    ggml_context_ptr            file, on_device;
    ggml_backend_buffer_ptr     buffer;
};
