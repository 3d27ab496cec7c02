// The two ends of a model, its embeddings and its output layer, as each sequence's adapter has them.
//
// An adapter may add a LoRA to an end, and may have rows of its own there, which replace all else.
// A classifier's head is an output layer with a row for each label, and a vocabulary of that size.
#pragma once

#include "ggml.h"

#include <cstdint>
#include <vector>

struct ggml_end {
    // Token t gets the sum over r of by_token[r][t] * by_width[r]. Both are empty with no LoRA.
    int64_t            rank = 0;
    std::vector<float> by_token;
    std::vector<float> by_width;

    std::vector<int32_t> ids; // ascending
    std::vector<uint8_t> rows;
    ggml_type            type = GGML_TYPE_F32;
};

struct ggml_ends {
    ggml_end input;
    ggml_end output;

    int64_t n_vocab = 0; // no later token is ever drawn
};

// For each row of a batch, its adapter's ends, or null.
struct ggml_ends_batch {
    std::vector<const ggml_ends *> of_token;
    std::vector<const ggml_ends *> of_output;
    std::vector<int32_t>           tokens;
};

// These are custom ops, whose userdata is a ggml_ends_batch. The CPU backend gives them by these names.
#define GGML_ENDS_INPUT_NAME  "ggml_backend_ends_input"
#define GGML_ENDS_OUTPUT_NAME "ggml_backend_ends_output"

// In place, on the model's own embeddings of the tokens.
void ggml_cpu_ends_input(ggml_tensor * dst, int ith, int nth, void * userdata);

// From the model's own logits, src[0], and their inputs, src[1]. Its rows may be longer than theirs.
void ggml_cpu_ends_output(ggml_tensor * dst, int ith, int nth, void * userdata);
