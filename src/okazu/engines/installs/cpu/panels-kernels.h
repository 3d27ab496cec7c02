// Products of quantized weights and a batch of any size, in one layout.
//
// A panel holds LANES rows, interleaved 4 bytes at a time. Each lane of a vector then sums one row,
// and 4 bytes of a token are a broadcast operand, so no sum is ever gathered across lanes. A panel
// takes the very bytes that its rows took: first the half-precision scales of all its blocks, and
// then the rest of each block.
//
// The integer arithmetic is ggml's own, and a token's result does not depend on its batch.
#pragma once

#include "panels-x86.h"

#include <algorithm>
#include <cstring>

#define PANELS_INLINE inline __attribute__((always_inline))
#define PANELS_EACH(i, n) _Pragma("GCC unroll 16") for (int i = 0; i < (n); ++i)

namespace panels {

typedef uint32_t vu __attribute__((vector_size(4*LANES)));
typedef int16_t  vs __attribute__((vector_size(4*LANES)));

constexpr int VECTOR = 4*LANES;

PANELS_INLINE vi load(const uint8_t * p, int index) {
    vi v;
    memcpy(&v, p + index*VECTOR, VECTOR);
    return v;
}

PANELS_INLINE vi bits(vi v, int shift, uint32_t mask) { return (vi) (((vu) v >> shift) & mask); }
PANELS_INLINE vf as_float(vi v)                       { return __builtin_convertvector(v, vf); }
PANELS_INLINE vi each(const int16_t * pair)           { return vi{} + *(const i32 *) pair; }

// a sum of `dot`, times the low or the high half of each lane of `scales`
PANELS_INLINE vi factor(vi scales, int half) {
    if (FUSED) {
        return (half ? scales : (vi) ((vu) scales << 16)) >> 16;
    }
    const vu one = (vu) bits(scales, 16*half, 0xffff);
    return (vi) (one | one << 16);
}
PANELS_INLINE vi times(vi sum, vi by) { return FUSED ? sum*by : pairs(sum, by); }
PANELS_INLINE vi times(vi sum, int by) { return times(sum, vi{} + (FUSED ? by : by*0x10001)); }

constexpr int64_t NEAR = 2048; // far enough ahead to hide the wait for memory

// the weights that a later pass will need, fetched evenly while this one computes
struct ahead {
    const uint8_t * next;
    int             step; // for each call

    PANELS_INLINE void fetch() {
        for (int i = 0; i < step; i += 64) {
            __builtin_prefetch(next + i);
        }
        next += step;
    }
};

//
// tokens, in 8 bits
//

// write n values, and the sum of each 16 of them; return their scale
inline float quantize(const float * x, int n, int8_t * q, int32_t * sums) {
    __m256 most = _mm256_setzero_ps();
    for (int i = 0; i < n; i += 8) {
        most = _mm256_max_ps(most, _mm256_andnot_ps(_mm256_set1_ps(-0.0f), _mm256_loadu_ps(x + i)));
    }
    most = _mm256_max_ps(most, _mm256_permute2f128_ps(most, most, 1));
    most = _mm256_max_ps(most, _mm256_permute_ps(most, 0x4e));
    most = _mm256_max_ps(most, _mm256_permute_ps(most, 0xb1));

    const float  top = _mm256_cvtss_f32(most);
    const __m256 by  = _mm256_set1_ps(top > 1e-30f ? 127/top : 0);
    for (int i = 0; i < n; i += 32) {
        __m256i v[4];
        PANELS_EACH(j, 4) { v[j] = _mm256_cvtps_epi32(_mm256_mul_ps(by, _mm256_loadu_ps(x + i + 8*j))); }
        __m256i bytes = _mm256_packs_epi16(_mm256_packs_epi32(v[0], v[1]), _mm256_packs_epi32(v[2], v[3]));
        bytes = _mm256_permutevar8x32_epi32(bytes, _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7));
        _mm256_storeu_si256((__m256i *) (q + i), bytes);

        __m256i sum = _mm256_sad_epu8(_mm256_xor_si256(bytes, _mm256_set1_epi8(-128)), _mm256_setzero_si256());
        sum = _mm256_add_epi32(sum, _mm256_srli_si256(sum, 8));
        sums[i/16]     = _mm256_extract_epi32(sum, 0) - 16*128;
        sums[i/16 + 1] = _mm256_extract_epi32(sum, 4) - 16*128;
    }
    return top/127;
}

// 32 values, for weights that are stored with OFFSET added
template <int OFFSET>
struct short_block {
    int8_t  q[32];
    float   scale;
    int32_t excess; // what undoes the offset

    void fill(const float * x) {
        int32_t sums[2];
        scale  = quantize(x, 32, q, sums);
        excess = -OFFSET*(sums[0] + sums[1]);
    }
};

// 256 values, with the sum of each PART of them
template <int PART>
struct long_block {
    int8_t  q[256];
    float   scale;
    int16_t sums[256/PART]; // in the order 0 2 1 3, in which the even and odd bytes of 4 scales come

    void fill(const float * x) {
        int32_t of16[16];
        scale = quantize(x, 256, q, of16);
        for (int i = 0; i < 256/PART; ++i) {
            sums[i/4*4 + i%2*2 + i%4/2] = PART == 16 ? of16[i] : of16[2*i] + of16[2*i + 1];
        }
    }
};

//
// formats
//
// VALUES and BYTES are those of one row's block, of which HEAD bytes are scales that go first.
// `split` turns one of ggml's blocks into its head and its words.
// `add` adds one block of a panel, times the same block of N tokens, to their totals.
//

struct q8_0 {
    static constexpr int VALUES = 32, BYTES = 34, HEAD = 2;
    using block = short_block<128>;

    static void split(const uint8_t * from, uint8_t * head, uint8_t * words) {
        memcpy(head, from, 2);
        for (int i = 0; i < 32; ++i) {
            words[i] = from[2 + i] ^ 0x80;
        }
    }

    template <int N>
    static PANELS_INLINE void add(const uint8_t * head, const uint8_t * w, const block * x, vf * total, ahead & later) {
        later.fetch();
        vi low[N], high[N];
        PANELS_EACH(t, N) { low[t] = vi{} + (FUSED ? x[t].excess : 0); high[t] = vi{}; }
        PANELS_EACH(g, 8) {
            const vi v = load(w, g);
            if (FUSED) {
                PANELS_EACH(t, N) { low[t] = dot(low[t], v, x[t].q + 4*g); }
            } else { // whole bytes would overflow a sum of 16 bits
                const vi l = bits(v, 0, 0x0f0f0f0f), h = bits(v, 4, 0x0f0f0f0f);
                PANELS_EACH(t, N) {
                    low[t]  = dot(low[t],  l, x[t].q + 4*g);
                    high[t] = dot(high[t], h, x[t].q + 4*g);
                }
            }
        }
        const vf scale = halves(head);
        PANELS_EACH(t, N) {
            const vi sum = FUSED ? low[t] : times(low[t], 1) + times(high[t], 16) + x[t].excess;
            total[t] += as_float(sum)*(scale*x[t].scale);
        }
    }
};

struct q4_0 {
    static constexpr int VALUES = 32, BYTES = 18, HEAD = 2;
    using block = short_block<8>;

    static void split(const uint8_t * from, uint8_t * head, uint8_t * words) {
        memcpy(head, from, 2);
        memcpy(words, from + 2, 16);
    }

    template <int N>
    static PANELS_INLINE void add(const uint8_t * head, const uint8_t * w, const block * x, vf * total, ahead & later) {
        later.fetch();
        vi sum[N];
        PANELS_EACH(t, N) { sum[t] = vi{} + (FUSED ? x[t].excess : 0); }
        PANELS_EACH(g, 4) {
            const vi v = load(w, g), l = bits(v, 0, 0x0f0f0f0f), h = bits(v, 4, 0x0f0f0f0f);
            PANELS_EACH(t, N) { sum[t] = dot(sum[t], l, x[t].q + 4*g); }
            PANELS_EACH(t, N) { sum[t] = dot(sum[t], h, x[t].q + 4*g + 16); }
        }
        const vf scale = halves(head);
        PANELS_EACH(t, N) {
            total[t] += as_float(FUSED ? sum[t] : times(sum[t], 1) + x[t].excess)*(scale*x[t].scale);
        }
    }
};

struct q4_K {
    static constexpr int VALUES = 256, BYTES = 144, HEAD = 4;
    using block = long_block<32>;

    // the words are the 3 of the 6-bit scales and minimums, and then 4 for each part, as in q4_0
    static void split(const uint8_t * from, uint8_t * head, uint8_t * words) {
        memcpy(head, from, 4);
        memcpy(words, from + 4, 12);
        for (int part = 0; part < 8; ++part) {
            const uint8_t * q = from + 16 + part/2*32;
            const int shift = part%2*4;
            for (int i = 0; i < 16; ++i) {
                words[12 + 16*part + i] = (q[i] >> shift & 15) | (q[i + 16] >> shift & 15) << 4;
            }
        }
    }

    template <int N>
    static PANELS_INLINE void add(const uint8_t * head, const uint8_t * w, const block * x, vf * total, ahead & later) {
        const vi a = load(w, 0), b = load(w, 1), c = load(w, 2);
        const vi scales[2]   = { bits(a, 0, 0x3f3f3f3f), bits(c, 0, 0x0f0f0f0f) | bits(a, 2, 0x30303030) };
        const vi minimums[2] = { bits(b, 0, 0x3f3f3f3f), bits(c, 4, 0x0f0f0f0f) | bits(b, 2, 0x30303030) };

        vi factors[8];
        PANELS_EACH(part, 8) { factors[part] = factor(bits(scales[part/4], part%2*8, 0x00ff00ff), part%4/2); }

        vi whole[N] = {};
        _Pragma("GCC unroll 1") for (int part = 0; part < 8; ++part) {
            later.fetch();
            vi sum[N] = {};
            PANELS_EACH(g, 4) {
                const vi v = load(w, 3 + 4*part + g), l = bits(v, 0, 0x0f0f0f0f), h = bits(v, 4, 0x0f0f0f0f);
                PANELS_EACH(t, N) { sum[t] = dot(sum[t], l, x[t].q + 32*part + 4*g); }
                PANELS_EACH(t, N) { sum[t] = dot(sum[t], h, x[t].q + 32*part + 4*g + 16); }
            }
            PANELS_EACH(t, N) { whole[t] += times(sum[t], factors[part]); }
        }
        const vf scale = halves(head), least = halves(head + 2*LANES);
        PANELS_EACH(t, N) {
            vi below = {};
            PANELS_EACH(i, 4) { below += pairs(bits(minimums[i/2], i%2*8, 0x00ff00ff), each(x[t].sums + 2*i)); }
            total[t] += (as_float(whole[t])*scale - as_float(below)*least)*x[t].scale;
        }
    }
};

struct q6_K {
    static constexpr int VALUES = 256, BYTES = 210, HEAD = 2;
    using block = long_block<16>;

    // the words are the 4 of the scales, and then 3 for each part: 12 of its values take the low 6
    // bits of a byte each, and the other 4 are spread over the high 2
    static void split(const uint8_t * from, uint8_t * head, uint8_t * words) {
        memcpy(head, from + 208, 2);
        memcpy(words, from + 192, 16);
        uint8_t q[256];
        for (int run = 0; run < 8; ++run) {
            const uint8_t * low = from + run/4*64 + run%2*32, * high = from + 128 + run/4*32;
            for (int i = 0; i < 32; ++i) {
                q[32*run + i] = (low[i] >> (run%4/2*4) & 15) | (high[i] >> (run%4*2) & 3) << 4;
            }
        }
        for (int part = 0; part < 16; ++part) {
            uint32_t v[4];
            memcpy(v, q + 16*part, 16);
            PANELS_EACH(g, 3) { v[g] |= (v[3] >> 2*g & 0x03030303) << 6; }
            memcpy(words + 16 + 12*part, v, 12);
        }
    }

    template <int N>
    static PANELS_INLINE void add(const uint8_t * head, const uint8_t * w, const block * x, vf * total, ahead & later) {
        vi scales[8], factors[16];
        PANELS_EACH(i, 8)     { scales[i] = (vi) ((vs) ((vu) load(w, i/2) << (i%2 ? 0 : 8)) >> 8); }
        PANELS_EACH(part, 16) { factors[part] = factor(scales[part/4*2 + part%2], part%4/2); }

        vi whole[N] = {};
        _Pragma("GCC unroll 1") for (int part = 0; part < 16; ++part) {
            if (part%2) {
                later.fetch();
            }
            const vi a = load(w, 4 + 3*part), b = load(w, 5 + 3*part), c = load(w, 6 + 3*part);
            const vi q[4] = {
                bits(a, 0, 0x3f3f3f3f), bits(b, 0, 0x3f3f3f3f), bits(c, 0, 0x3f3f3f3f),
                bits(a, 6, 0x03030303) | bits(b, 4, 0x0c0c0c0c) | bits(c, 2, 0x30303030),
            };
            constexpr int RUN = FUSED ? 4 : 2; // more would overflow a sum of 16 bits
            PANELS_EACH(t, N) {
                PANELS_EACH(run, 4/RUN) {
                    vi sum = {};
                    PANELS_EACH(g, RUN) { sum = dot(sum, q[RUN*run + g], x[t].q + 16*part + 4*(RUN*run + g)); }
                    whole[t] += times(sum, factors[part]);
                }
            }
        }
        const vf scale = halves(head);
        PANELS_EACH(t, N) {
            vi offset = {};
            PANELS_EACH(i, 8) { offset += pairs(scales[i], each(x[t].sums + 2*i)); }
            total[t] += as_float(whole[t] - offset*32)*(scale*x[t].scale);
        }
    }
};

//
// whole matrices
//

// a batch is cut into tiles of nearly one width, and each tile's blocks are stored side by side
struct batch {
    int64_t tokens, blocks;

    int64_t tiles() const            { return (tokens + TILE - 1)/TILE; }
    int64_t start(int64_t tile) const { return tile*tokens/tiles(); }
    int64_t width(int64_t tile) const { return start(tile + 1) - start(tile); }
};

// `rows` is a multiple of LANES
template <typename F>
void pack(const uint8_t * from, uint8_t * to, int64_t rows, int64_t blocks) {
    constexpr int BODY = F::BYTES - F::HEAD;
    for (int64_t row = 0; row < rows; ++row) {
        const int64_t lane  = row%LANES;
        uint8_t *     heads = to + (row - lane)*blocks*F::BYTES;
        uint8_t *     body  = heads + LANES*blocks*F::HEAD;
        for (int64_t b = 0; b < blocks; ++b, from += F::BYTES) {
            uint8_t head[F::HEAD], words[BODY];
            F::split(from, head, words);
            PANELS_EACH(i, F::HEAD/2) { memcpy(heads + LANES*(b*F::HEAD + 2*i) + 2*lane, head + 2*i, 2); }
            for (int i = 0; i < BODY/4; ++i) {
                memcpy(body + LANES*b*BODY + i*VECTOR + 4*lane, words + 4*i, 4);
            }
        }
    }
}

// `row` gives a token's values
template <typename F, typename Row>
void quantize_tile(const batch & all, int64_t tile, Row row, typename F::block * to) {
    const int64_t start = all.start(tile), width = all.width(tile);
    for (int64_t t = 0; t < width; ++t) {
        const float * x = row(start + t);
        for (int64_t b = 0; b < all.blocks; ++b) {
            to[start*all.blocks + b*width + t].fill(x + b*F::VALUES);
        }
    }
}

template <typename F, int N>
__attribute__((noinline))
void multiply_tile(const uint8_t * panel, const typename F::block * x, int64_t blocks, int width, ahead later, float * out, int64_t stride) {
    if constexpr (N > 1) {
        if (width < N) {
            return multiply_tile<F, N - 1>(panel, x, blocks, width, later, out, stride);
        }
    }
    const uint8_t * body = panel + LANES*blocks*F::HEAD;

    vf total[N] = {};
    for (int64_t b = 0; b < blocks; ++b) {
        F::template add<N>(panel + LANES*b*F::HEAD, body + LANES*b*(F::BYTES - F::HEAD), x + b*N, total, later);
    }
    PANELS_EACH(t, N) { memcpy(out + t*stride, &total[t], VECTOR); }
}

// out[token*stride + row], for the rows of the panels [first, last)
template <typename F>
void multiply(const uint8_t * weights, int64_t first, int64_t last, const batch & all, const typename F::block * x, float * out, int64_t stride) {
    const int64_t size = LANES*all.blocks*F::BYTES, tiles = all.tiles();
    const int64_t step = (LANES*F::BYTES*32/F::VALUES + tiles - 1)/tiles;
    for (int64_t index = first; index < last; ++index) {
        const uint8_t * panel = weights + index*size;
        const uint8_t * next  = panel + (tiles == 1 ? LANES*all.blocks*F::HEAD + NEAR : size);
        for (int64_t tile = 0, start = 0; tile < tiles; ++tile) {
            const int64_t end   = all.start(tile + 1);
            const ahead   later = { next + tile*size/tiles, (int) step };
            multiply_tile<F, TILE>(panel, x + start*all.blocks, all.blocks, end - start, later, out + start*stride + index*LANES, stride);
            start = end;
        }
    }
}

} // namespace panels
