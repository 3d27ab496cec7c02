// `driver FORMAT ROWS VALUES TOKENS`: reads ggml's blocks and then the tokens, and writes the
// products for each batch of the first 1 to TOKENS tokens. Every buffer has its exact size.
#include "panels-kernels.h"

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

template <typename F>
int run(int64_t rows, int64_t values, int64_t tokens) {
    const int64_t blocks = values/F::VALUES, count = rows/panels::LANES;
    std::vector<uint8_t> given(rows*blocks*F::BYTES), packed(given.size());
    std::vector<float>   input(tokens*values);
    if (fread(given.data(), 1, given.size(), stdin) != given.size() || fread(input.data(), 4, input.size(), stdin) != input.size()) {
        return 1;
    }
    panels::pack<F>(given.data(), packed.data(), rows, blocks);
    for (int64_t n = 1; n <= tokens; ++n) {
        const panels::batch all = { n, blocks };
        std::vector<typename F::block> x(n*blocks);
        std::vector<float>             out(n*rows);
        for (int64_t tile = 0; tile < all.tiles(); ++tile) {
            panels::quantize_tile<F>(all, tile, [&](int64_t t) { return input.data() + t*values; }, x.data());
        }
        panels::multiply<F>(packed.data(), count/2, count, all, x.data(), out.data(), rows);
        panels::multiply<F>(packed.data(), 0, count/2, all, x.data(), out.data(), rows);
        fwrite(out.data(), 4, out.size(), stdout);
    }
    return 0;
}

int main(int, char ** words) {
    const std::string name = words[1];
    const auto chosen = name == "Q4_0" ? run<panels::q4_0> : name == "Q8_0" ? run<panels::q8_0> : name == "Q4_K" ? run<panels::q4_K> : run<panels::q6_K>;
    return chosen(atoi(words[2]), atoi(words[3]), atoi(words[4]));
}
