// `driver FORMAT ROWS VALUES TOKENS`: reads ggml's blocks and then the tokens, and writes the
// products for each batch of the first 1 to TOKENS tokens. Every buffer has its exact size.
// `driver attention QUERIES HEADS SIZE CELLS CAP`: reads keys, values, masks, queries and sinks, and
// writes the results for each batch of the first 1 to QUERIES queries of every head.
// `driver gelu`: reads floats, and writes their GELU.
#include "attention-kernel.h"

#include <cstdio>
#include <cstdlib>
#include <string>
#include <vector>

template <typename T>
std::vector<T> read(int64_t count) {
    std::vector<T> all(count);
    if (fread(all.data(), sizeof(T), count, stdin) != all.size()) {
        exit(1);
    }
    return all;
}

template <typename F>
int run(int64_t rows, int64_t values, int64_t tokens) {
    const int64_t blocks = values/F::VALUES, count = rows/panels::LANES;
    auto given = read<uint8_t>(rows*blocks*F::BYTES), packed = given;
    auto input = read<float>(tokens*values);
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

template <typename F>
int run_floats(int64_t rows, int64_t values, int64_t tokens) {
    auto given = read<typename F::value>(rows*values), packed = given;
    auto input = read<float>(tokens*values);
    panels::pack_floats<F>(given.data(), packed.data(), rows, values);
    std::vector<const float *> x;
    for (int64_t n = 1; n <= tokens; ++n) {
        std::vector<float> out(n*rows);
        x.push_back(&input[(n - 1)*values]);
        panels::multiply_floats<F>((const uint8_t *) packed.data(), 0, rows/panels::PAIR, x.data(), n, values, out.data(), rows);
        fwrite(out.data(), 4, out.size(), stdout);
    }
    return 0;
}

int run_attention(int64_t count, int64_t heads, int64_t size, int64_t cells, float cap) {
    const auto keys = read<uint8_t>(2*cells*heads*size), values = read<uint8_t>(2*cells*heads*size);
    const auto masks = read<uint16_t>(count*cells);
    const auto asked = read<float>(count*heads*size), sinks = read<float>(heads);

    panels::attention kernel;
    for (int64_t n = 1; n <= count; ++n) {
        std::vector<float>         out(n*heads*size);
        std::vector<panels::query> queries;
        for (int64_t head = 0; head < heads; ++head) {
            for (int64_t t = 0; t < n; ++t) {
                queries.push_back({ &asked[(t*heads + head)*size], &masks[t*cells], &out[(t*heads + head)*size], sinks[head] });
            }
        }
        kernel.run(queries.data(), n, heads, { keys.data(), size, 2*heads*size }, 2*size, { values.data(), size, 2*heads*size }, 2*size, cells, { 0.25f, cap });
        fwrite(out.data(), 4, out.size(), stdout);
    }
    return 0;
}

int main(int, char ** words) {
    using namespace panels;
    const std::string name = words[1];
    for (vf x; name == "gelu" && fread(&x, sizeof(x), 1, stdin);) {
        x = gelu(x);
        fwrite(&x, sizeof(x), 1, stdout);
    }
    if (name == "gelu") {
        return 0;
    }
    if (name == "attention") {
        return run_attention(atoi(words[2]), atoi(words[3]), atoi(words[4]), atoi(words[5]), atof(words[6]));
    }
    const auto chosen = name == "Q4_0" ? run<q4_0> : name == "Q8_0" ? run<q8_0> : name == "Q4_K" ? run<q4_K> : name == "Q6_K" ? run<q6_K> :
                        name == "F32" ? run_floats<f32> : name == "F16" ? run_floats<f16> : run_floats<bf16>;
    return chosen(atoi(words[2]), atoi(words[3]), atoi(words[4]));
}
