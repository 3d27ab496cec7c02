#include "server-scores.h"

#include <algorithm>
#include <cmath>

server_scores_step server_scores_of(const float * logits, int n_vocab, const std::vector<llama_token> & wanted, int top) {
    const auto is_likelier = [&](llama_token a, llama_token b) { return logits[a] > logits[b]; };

    // a heap, with the least likely of them in front
    std::vector<llama_token> best;
    for (llama_token id = 0; id < n_vocab && top > 0; ++id) {
        if (std::isfinite(logits[id]) && ((int) best.size() < top || is_likelier(id, best.front()))) {
            best.push_back(id);
            std::push_heap(best.begin(), best.end(), is_likelier);
            if ((int) best.size() > top) {
                std::pop_heap(best.begin(), best.end(), is_likelier);
                best.pop_back();
            }
        }
    }

    const float most = *std::max_element(logits, logits + n_vocab);

    double sum = 0;
    for (llama_token id = 0; id < n_vocab; ++id) {
        sum += std::exp(logits[id] - most);
    }

    server_scores_step step = { wanted, {} };
    step.ids.insert(step.ids.end(), best.begin(), best.end());
    for (const llama_token id : step.ids) {
        step.logprobs.push_back(logits[id] - most - std::log(sum));
    }
    return step;
}
