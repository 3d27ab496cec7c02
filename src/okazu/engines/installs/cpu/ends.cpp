#include "ends.h"

#include "ggml-cpu.h"
#include "vec.h"

#include <algorithm>
#include <cmath>
#include <cstring>

namespace {

size_t first_from(const ggml_end & end, int64_t id) {
    return std::lower_bound(end.ids.begin(), end.ids.end(), id) - end.ids.begin();
}

void embed(const ggml_end & end, int32_t token, int64_t width, float * to) {
    const size_t own = first_from(end, token);
    if (own < end.ids.size() && end.ids[own] == token) {
        const uint8_t * row = end.rows.data() + own*ggml_row_size(end.type, width);
        if (end.type == GGML_TYPE_F32) {
            memcpy(to, row, width*sizeof(float));
        } else {
            ggml_get_type_traits(end.type)->to_float(row, to, width);
        }
        return;
    }

    const int64_t n_tokens = end.rank ? end.by_token.size()/end.rank : 0;
    for (int64_t r = 0; r < end.rank && token < n_tokens; ++r) {
        ggml_vec_mad_f32(width, to, &end.by_width[r*width], end.by_token[r*n_tokens + token]);
    }
}

// These two work on the logits [from, to).

void add_lora(const ggml_end & end, const float * x, int64_t width, float * logits, int64_t from, int64_t to) {
    const int64_t n_tokens = end.rank ? end.by_token.size()/end.rank : 0;
    for (int64_t r = 0; r < end.rank && from < n_tokens; ++r) {
        float weight;
        ggml_vec_dot_f32(width, &weight, 0, &end.by_width[r*width], 0, x, 0, 1);
        ggml_vec_mad_f32(std::min(to, n_tokens) - from, logits + from, &end.by_token[r*n_tokens + from], weight);
    }
}

// One pass over an adapter's rows serves all the outputs that it has in the batch.
void set_own(const ggml_end & end, const std::vector<int64_t> & outputs, ggml_tensor * dst, int64_t from, int64_t to) {
    const size_t first = first_from(end, from), last = first_from(end, to);
    if (first == last) {
        return;
    }

    const ggml_tensor * inputs = dst->src[1];
    const auto        * traits = ggml_get_type_traits_cpu(end.type);
    const int64_t       width  = inputs->ne[0];
    const size_t        x_size = ggml_row_size(traits->vec_dot_type, width);
    const size_t        w_size = ggml_row_size(end.type, width);

    thread_local std::vector<uint8_t> xs;
    xs.resize(outputs.size()*x_size);
    for (size_t i = 0; i < outputs.size(); ++i) {
        const float * x = (const float *) inputs->data + outputs[i]*width;
        ggml_get_type_traits_cpu(traits->vec_dot_type)->from_float(x, &xs[i*x_size], width);
    }

    for (size_t own = first; own < last; ++own) {
        for (size_t i = 0; i < outputs.size(); ++i) {
            float * logit = (float *) dst->data + outputs[i]*dst->ne[0] + end.ids[own];
            traits->vec_dot(width, logit, 0, &end.rows[own*w_size], 0, &xs[i*x_size], 0, 1);
        }
    }
}

} // namespace

void ggml_cpu_ends_input(ggml_tensor * dst, int ith, int nth, void * userdata) {
    const auto & batch = *(const ggml_ends_batch *) userdata;

    for (size_t i = ith; i < batch.tokens.size(); i += nth) {
        if (batch.of_token[i]) {
            embed(batch.of_token[i]->input, batch.tokens[i], dst->ne[0], (float *) dst->data + i*dst->ne[0]);
        }
    }
}

// Each thread takes a part of the vocabulary, so none waits for another.
void ggml_cpu_ends_output(ggml_tensor * dst, int ith, int nth, void * userdata) {
    const auto & batch = *(const ggml_ends_batch *) userdata;

    const ggml_tensor * base = dst->src[0], * inputs = dst->src[1];

    // a graph may keep a row for each token, or only those of the outputs
    const int64_t n_rows = dst->ne[1];
    const auto  & of_row = n_rows == (int64_t) batch.of_token.size() ? batch.of_token : batch.of_output;
    GGML_ASSERT(n_rows == (int64_t) of_row.size());

    const int64_t part = GGML_PAD((dst->ne[0] + nth - 1)/nth, 64);
    const int64_t from = std::min(dst->ne[0], ith*part), to = std::min(dst->ne[0], from + part);

    for (int64_t i = 0; i < n_rows; ++i) {
        float * logits = (float *) dst->data + i*dst->ne[0];

        const int64_t known = std::min(base->ne[0], of_row[i] ? of_row[i]->n_vocab : base->ne[0]);
        const int64_t split = std::clamp(known, from, to);

        std::copy_n((const float *) base->data + i*base->ne[0] + std::min(from, known), split - from, logits + from);
        std::fill(logits + split, logits + to, -INFINITY);
        if (of_row[i]) {
            add_lora(of_row[i]->output, (const float *) inputs->data + i*inputs->ne[0], inputs->ne[0], logits, from, split);
        }
    }

    std::vector<int64_t> outputs;
    for (auto row = of_row.begin(); row != of_row.end(); ++row) {
        if (*row && std::find(of_row.begin(), row, *row) == row) {
            outputs.clear();
            for (int64_t i = 0; i < n_rows; ++i) {
                if (of_row[i] == *row) {
                    outputs.push_back(i);
                }
            }
            set_own((*row)->output, outputs, dst, from, to);
        }
    }
}
