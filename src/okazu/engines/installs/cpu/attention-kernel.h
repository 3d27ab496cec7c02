// Attention over a cache of half-precision keys and values, in blocks of cells.
//
// A block is widened once, and then serves every query that reads it: the heads of one group, and
// the tokens of a prompt or a draft. A query's result does not depend on the others in its batch.
#pragma once

#include "panels-floats.h"

#include <cmath>
#include <vector>

namespace panels {

constexpr int CELLS     = 4*LANES;
constexpr int HEAD_STEP = 16; // a head's size is a multiple of this

// one head's keys or values
struct cached {
    const uint8_t * data;
    int64_t         size, cell_bytes;

    const uint8_t * cell(int64_t index) const { return data + index*cell_bytes; }
};

struct query {
    const float    * values;
    const uint16_t * mask; // for each cell, in half precision
    float          * out;
    float            sink; // a score with no value, or minus infinity
};

struct scoring {
    float scale, cap;
};

PANELS_INLINE float highest(vf v) {
    __m256 parts[LANES/8];
    memcpy(parts, &v, VECTOR);
    __m256 most = _mm256_max_ps(parts[0], parts[LANES/8 - 1]);
    most = _mm256_max_ps(most, _mm256_permute2f128_ps(most, most, 1));
    most = _mm256_max_ps(most, _mm256_permute_ps(most, 0x4e));
    return _mm256_cvtss_f32(_mm256_max_ps(most, _mm256_permute_ps(most, 0xb1)));
}

// to[value*CELLS + cell], for 8 cells
inline void widen_across(const uint8_t * const * cells, int64_t size, float * to) {
    for (int64_t at = 0; at < size; at += HEAD_STEP) {
        __m256i a[8], b[8];
        PANELS_EACH(i, 8) { a[i] = _mm256_loadu_si256((const __m256i *) (cells[i] + 2*at)); }
        PANELS_EACH(i, 4) {
            b[i]     = _mm256_unpacklo_epi16(a[2*i], a[2*i + 1]);
            b[i + 4] = _mm256_unpackhi_epi16(a[2*i], a[2*i + 1]);
        }
        PANELS_EACH(i, 4) {
            a[i/2*4 + i%2]     = _mm256_unpacklo_epi32(b[2*i], b[2*i + 1]);
            a[i/2*4 + i%2 + 2] = _mm256_unpackhi_epi32(b[2*i], b[2*i + 1]);
        }
        PANELS_EACH(i, 8) {
            const __m256i both = i%2 ? _mm256_unpackhi_epi64(a[i - 1], a[i]) : _mm256_unpacklo_epi64(a[i], a[i + 1]);
            _mm256_storeu_ps(to + (at + i)*CELLS,     _mm256_cvtph_ps(_mm256_castsi256_si128(both)));
            _mm256_storeu_ps(to + (at + i + 8)*CELLS, _mm256_cvtph_ps(_mm256_extracti128_si256(both, 1)));
        }
    }
}

// One thread's work on some heads of one sequence. Each head has the same tokens' queries.
class attention {
public:
    // `queries` has `rows` for each head in turn. A head's cache starts `*_step` bytes after the last one's.
    void run(const query * queries, int64_t rows, int64_t heads, cached keys, int64_t key_step, cached values, int64_t value_step, int64_t cells, scoring how) {
        const int64_t count = rows*heads, width = (values.size + LANES - 1)/LANES;
        own.resize(count*keys.size);
        sums.assign(count*width, vf{});
        weights.assign(count, vf{});
        tops.assign(count, -1e30f);
        block.resize((keys.size + values.size)*CELLS/LANES);
        biases.resize(rows*CELLS/LANES);
        reads.resize(rows);
        zeros.resize(2*std::max(keys.size, values.size));
        for (int64_t i = 0; i < count; ++i) {
            std::copy_n(queries[i].values, keys.size, &own[i*keys.size]);
        }

        for (int64_t first = 0; first < cells; first += CELLS) {
            if (!read_masks(queries, rows, first, cells)) {
                continue;
            }
            for (int64_t head = 0; head < heads; ++head) {
                // what comes next is the same cells of the next head, or else the next cells
                const auto onward = [&](const cached & of, int64_t step) { return head + 1 < heads ? step : CELLS*of.cell_bytes - head*step; };
                widen(keys, head*key_step, onward(keys, key_step), values, head*value_step, onward(values, value_step), first);
                for (int64_t row = 0; row < rows; row += ROWS) {
                    const int64_t n = std::min<int64_t>(ROWS, rows - row);
                    if (std::count(&reads[row], &reads[row] + n, 1)) {
                        add_block<ROWS>(n, head*rows + row, row, keys.size, values.size, how);
                    }
                }
            }
        }

        for (int64_t i = 0; i < count; ++i) {
            const float top = std::max(tops[i], queries[i].sink), kept = std::exp(tops[i] - top);
            float weight = 0;
            PANELS_EACH(lane, LANES) { weight += weights[i][lane]; }
            weight = weight*kept + std::exp(queries[i].sink - top);
            for (int64_t at = 0; at < width; ++at) {
                const vf out = sums[i*width + at]*(weight == 0 ? 0 : kept/weight);
                memcpy(queries[i].out + at*LANES, &out, VECTOR);
            }
        }
    }

private:
    static constexpr uint16_t MASKED = 0xfc00;

    std::vector<float>   own, tops;
    std::vector<vf>      sums, weights, block, biases;
    std::vector<uint8_t> reads, zeros;
    uint16_t             hidden[CELLS]; // MASKED where no query reads the cell

    // whether any query reads any of the block
    bool read_masks(const query * queries, int64_t rows, int64_t first, int64_t cells) {
        std::fill_n(hidden, CELLS, MASKED);
        bool any = false;
        for (int64_t row = 0; row < rows; ++row) {
            uint16_t mask[CELLS], differs = 0;
            std::fill_n(mask, CELLS, MASKED);
            std::copy_n(queries[row].mask + first, std::min<int64_t>(CELLS, cells - first), mask);
            for (int i = 0; i < CELLS; ++i) {
                differs  |= mask[i] ^ MASKED;
                hidden[i] = mask[i] == MASKED ? hidden[i] : 0;
            }
            PANELS_EACH(i, CELLS/LANES) { biases[row*CELLS/LANES + i] = halves((const uint8_t *) (mask + i*LANES)); }
            any |= reads[row] = differs != 0;
        }
        return any;
    }

    // a cell that none reads counts as zeros, since an earlier request may have left a NaN there
    void widen(const cached & keys, int64_t key_at, int64_t next_key, const cached & values, int64_t value_at, int64_t next_value, int64_t first) {
        const auto cell = [&](const cached & of, int64_t at, int64_t next, int i) {
            if (hidden[i] == MASKED) {
                return (const uint8_t *) zeros.data();
            }
            const uint8_t * found = of.cell(first + i) + at;
            for (int64_t line = 0; line < 2*of.size; line += 64) {
                __builtin_prefetch((const void *) ((uintptr_t) found + next + line), 0, 2);
            }
            return found;
        };
        vf * to = &block[keys.size*CELLS/LANES];
        for (int start = 0; start < CELLS; start += 8) {
            const uint8_t * eight[8];
            PANELS_EACH(i, 8) { eight[i] = cell(keys, key_at, next_key, start + i); }
            widen_across(eight, keys.size, (float *) block.data() + start);
            for (int i = 0; i < 8; ++i) {
                const uint8_t * from = cell(values, value_at, next_value, start + i);
                for (int64_t at = 0; at < values.size; at += LANES) {
                    *to++ = halves(from + 2*at);
                }
            }
        }
    }

    template <int N>
    void add_block(int64_t n, int64_t index, int64_t row, int64_t key_size, int64_t value_size, scoring how) {
        if constexpr (N > 1) {
            if (n < N) {
                return add_block<N - 1>(n, index, row, key_size, value_size, how);
            }
        }
        constexpr int PARTS = CELLS/LANES;
        const int64_t width = value_size/LANES;

        vf scores[N][PARTS] = {};
        add_products<N>(&own[index*key_size], key_size, block.data(), key_size, PARTS, scores[0]);
        for (int t = 0; t < N; ++t) {
            vf most = vf{} + tops[index + t];
            PANELS_EACH(i, PARTS) {
                const vf bias  = biases[(row + t)*PARTS + i];
                vf       score = scores[t][i]*how.scale;
                for (int lane = 0; how.cap != 0 && lane < LANES; ++lane) {
                    score[lane] = how.cap*std::tanh(score[lane]/how.cap);
                }
                scores[t][i] = bias == -INFINITY ? bias : score + bias;
                most         = scores[t][i] > most ? scores[t][i] : most;
            }
            if (const float top = highest(most); top > tops[index + t]) {
                const vf kept = exp_below(vf{} + (tops[index + t] - top));
                for (int64_t at = 0; at < width; ++at) {
                    sums[(index + t)*width + at] *= kept;
                }
                weights[index + t] *= kept;
                tops[index + t]     = top;
            }
            PANELS_EACH(i, PARTS) { weights[index + t] += scores[t][i] = exp_below(scores[t][i] - tops[index + t]); }
        }
        add_products<N>((const float *) scores, CELLS, &block[key_size*PARTS], CELLS, width, &sums[index*width]);
    }
};

} // namespace panels
