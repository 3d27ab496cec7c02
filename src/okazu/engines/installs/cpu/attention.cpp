// how ggml reaches the kernel in attention-kernel.h

#include "attention.h"

#if defined(__AVX2__) && defined(__FMA__) && defined(__F16C__) && defined(__GNUC__)

#include "attention-kernel.h"
#include "ggml-cpu-impl.h"
#include "ggml-impl.h"

namespace {

using namespace panels;

// the queries that a thread takes at once: enough to pay for widening a block
constexpr int64_t QUERIES = 48;

constexpr int64_t TASKS_PER_THREAD = 2;

// consecutive tokens that read one stream of the cache
struct tile {
    int64_t plane, stream, first, count;
};

void cut_into_tiles(const ggml_tensor * op, int64_t most, std::vector<tile> & tiles) {
    const ggml_tensor * q = op->src[0], * k = op->src[1], * cells = op->src[5];

    tiles.clear();
    for (int64_t plane = 0; plane < q->ne[3]; ++plane) {
        for (int64_t t = 0; t < q->ne[1]; ++t) {
            const int64_t stream = cells ? ((const int64_t *) cells->data)[t]/(k->nb[3]/k->nb[1]) : plane/(q->ne[3]/k->ne[3]);
            if (t == 0 || tiles.back().stream != stream || tiles.back().count == most) {
                tiles.push_back({ plane, stream, t, 0 });
            }
            ++tiles.back().count;
        }
    }
}

// the query heads [first, last), which are whole groups or a part of one
void attend(ggml_tensor * op, const tile & of, int64_t first, int64_t last) {
    thread_local attention          kernel;
    thread_local std::vector<query> queries;

    const ggml_tensor * q = op->src[0], * k = op->src[1], * v = op->src[2], * mask = op->src[3], * sinks = op->src[4];
    const int64_t group = q->ne[2]/k->ne[2], own = first/group, heads = (last - 1)/group + 1 - own;

    thread_local std::vector<uint16_t> unmasked; // as in an image encoder
    unmasked.resize(mask ? 0 : k->ne[1]);

    queries.clear();
    for (int64_t start = first; start < last; start += group) {
        for (int64_t t = of.first; t < of.first + of.count; ++t) {
            for (int64_t head = start; head < std::min(start + group, last); ++head) {
                queries.push_back({
                    (const float *) ((const char *) q->data + t*q->nb[1] + head*q->nb[2] + of.plane*q->nb[3]),
                    !mask ? unmasked.data() : (const uint16_t *) ((const char *) mask->data + t*mask->nb[1] + of.plane%mask->ne[3]*mask->nb[3]),
                    (float *) ((char *) op->data + head*op->nb[1] + t*op->nb[2] + of.plane*op->nb[3]),
                    sinks ? ((const float *) sinks->data)[head] : -INFINITY,
                });
            }
        }
    }
    const auto cache = [&](const ggml_tensor * all) {
        return cached{ (const uint8_t *) all->data + own*all->nb[2] + of.stream*all->nb[3], all->ne[0], (int64_t) all->nb[1] };
    };
    const scoring how = { ggml_get_op_params_f32(op, 0), ggml_get_op_params_f32(op, 2) };
    kernel.run(queries.data(), queries.size()/heads, heads, cache(k), k->nb[2], cache(v), v->nb[2], k->ne[1], how);
}

} // namespace

bool ggml_cpu_attention_fits(int64_t head_size) {
    return head_size%HEAD_STEP == 0;
}

bool ggml_cpu_attention(const ggml_compute_params * params, ggml_tensor * op) {
    const ggml_tensor * q = op->src[0], * k = op->src[1], * v = op->src[2], * mask = op->src[3];

    const bool has_alibi = ggml_get_op_params_f32(op, 1) != 0;
    const bool is_usual  = q->type == GGML_TYPE_F32 && k->type == GGML_TYPE_F16 && v->type == GGML_TYPE_F16 &&
                           (!mask || mask->ne[2] == 1) && k->ne[2] == v->ne[2] && k->ne[3] == v->ne[3] && v->nb[0] == sizeof(ggml_fp16_t);
    if (has_alibi || !is_usual || !ggml_cpu_attention_fits(k->ne[0]) || !ggml_cpu_attention_fits(v->ne[0])) {
        GGML_ASSERT(!op->src[5]);
        return false;
    }

    thread_local std::vector<tile> tiles;
    const int64_t group = q->ne[2]/k->ne[2];
    cut_into_tiles(op, std::max<int64_t>(1, QUERIES/group), tiles);
    if (tiles.empty()) {
        return true;
    }

    // Neighbouring heads are neighbours in memory, so a task takes several where it has few tokens.
    // A group is split only where threads would be idle, because each part reads the same cache.
    const int64_t parts  = (TASKS_PER_THREAD*params->nth + tiles.size() - 1)/tiles.size();
    const int64_t splits = std::clamp<int64_t>(params->nth/(tiles.size()*k->ne[2]), 1, group);

    if (params->ith == 0) {
        ggml_threadpool_chunk_set(params->threadpool, params->nth);
    }
    ggml_barrier(params->threadpool);

    int64_t task = 0, mine = params->ith;
    for (const tile & each : tiles) {
        const int64_t together = std::max<int64_t>(1, std::min(QUERIES/(each.count*group), k->ne[2]/parts));
        for (int64_t own = 0; own < k->ne[2]; own += together) {
            const int64_t heads = std::min(together, k->ne[2] - own)*group;
            for (int64_t split = 0; split < splits; ++split) {
                if (task++ == mine) {
                    attend(op, each, own*group + split*heads/splits, own*group + (split + 1)*heads/splits);
                    mine = ggml_threadpool_chunk_add(params->threadpool, 1);
                }
            }
        }
    }
    return true;
}

#else

bool ggml_cpu_attention_fits(int64_t) {
    return false;
}

bool ggml_cpu_attention(const ggml_compute_params *, ggml_tensor *) {
    return false;
}

#endif
