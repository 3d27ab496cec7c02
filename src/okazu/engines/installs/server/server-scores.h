// The log-probabilities that a model gives to a prompt's own tokens, and to chosen ones after it.
#pragma once

#include "llama.h"

#include <vector>

struct server_scores_params {
    int start = 0; // the first of the prompt's tokens to score; 0 in a task that generates
    int top   = 0; // how many of the likeliest to give beside each

    std::vector<llama_token> next; // those to score after the whole prompt
};

struct server_scores_step {
    std::vector<llama_token> ids;
    std::vector<float>       logprobs;
};

// the `wanted` tokens, and then the `top` likeliest
server_scores_step server_scores_of(const float * logits, int n_vocab, const std::vector<llama_token> & wanted, int top);
