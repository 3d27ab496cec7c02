#include "llama-ends.h"

#include "llama-batch.h"
#include "llama-mmap.h"
#include "llama-model.h"

#include "ggml-backend.h"
#include "gguf.h"

#include <algorithm>
#include <stdexcept>
#include <string>

namespace {

// Up to this many rows stay exact, as those of a head or of added tokens do.
constexpr size_t ENDS_FEW_ROWS = 1024;

struct ends_reader {
    const gguf_context * gguf;
    ggml_context       * tensors;
    llama_file         & file;

    static void require(bool holds, const std::string & name) {
        if (!holds) {
            throw std::runtime_error("the adapter's " + name + " does not fit the model");
        }
    }

    // the file is then at its data
    const ggml_tensor * open(const std::string & name) {
        const ggml_tensor * tensor = ggml_get_tensor(tensors, name.c_str());
        if (tensor) {
            const size_t start = gguf_get_data_offset(gguf) + gguf_get_tensor_offset(gguf, gguf_find_tensor(gguf, name.c_str()));
            require(start <= file.size() && ggml_nbytes(tensor) <= file.size() - start, name);
            file.seek(start, SEEK_SET);
        }
        return tensor;
    }

    template <typename T>
    const ggml_tensor * read(const std::string & name, ggml_type type, std::vector<T> & values) {
        const ggml_tensor * tensor = open(name);
        if (tensor) {
            require(tensor->type == type && ggml_is_matrix(tensor), name);
            values.resize(ggml_nelements(tensor));
            file.read_raw(values.data(), ggml_nbytes(tensor));
        }
        return tensor;
    }

    // Many rows are held about as narrowly as the model's own, since each step reads them all.
    void read_rows(const std::string & name, const ggml_tensor * base, ggml_end & end) {
        const int64_t       width = base->ne[0];
        const ggml_tensor * rows  = open(name);
        require(rows && rows->ne[0] == width && ggml_nrows(rows) == (int64_t) end.ids.size(), name);
        require(rows->type == GGML_TYPE_F32 || rows->type == GGML_TYPE_F16 || rows->type == GGML_TYPE_BF16, name);

        if (end.ids.size() > ENDS_FEW_ROWS && base->type != GGML_TYPE_F32) {
            end.type = ggml_is_quantized(base->type) ? GGML_TYPE_Q8_0 : GGML_TYPE_F16;
        }
        const size_t size = ggml_row_size(end.type, width);
        end.rows.resize(end.ids.size()*size);

        std::vector<float>    row(width);
        std::vector<uint16_t> narrow(width);
        for (size_t i = 0; i < end.ids.size(); ++i) {
            if (rows->type == GGML_TYPE_F32) {
                file.read_raw(row.data(), rows->nb[1]);
            } else {
                file.read_raw(narrow.data(), rows->nb[1]);
                ggml_get_type_traits(rows->type)->to_float(narrow.data(), row.data(), width);
            }
            ggml_quantize_chunk(end.type, row.data(), &end.rows[i*size], 0, 1, width, nullptr);
        }
    }

    void read_end(const std::string & name, const ggml_tensor * base, int64_t n_vocab, ggml_end & end) {
        require(base, name);

        const auto * by_token = read(name + ".by_token", GGML_TYPE_F32, end.by_token);
        const auto * by_width = read(name + ".by_width", GGML_TYPE_F32, end.by_width);
        if (by_token || by_width) {
            require(by_token && by_width && by_token->ne[1] == by_width->ne[1] && by_width->ne[0] == base->ne[0], name);
            end.rank = by_token->ne[1];
        }

        if (read(name + ".ids", GGML_TYPE_I32, end.ids)) {
            require(!end.ids.empty() && std::is_sorted(end.ids.begin(), end.ids.end()), name + ".ids");
            require(end.ids.front() >= 0 && end.ids.back() < n_vocab, name + ".ids");
            read_rows(name + ".rows", base, end);
        }
    }
};

ggml_custom_op_t ends_op(const char * name) {
    auto * cpu = ggml_backend_dev_backend_reg(ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU));
    return (ggml_custom_op_t) ggml_backend_reg_get_proc_address(cpu, name);
}

} // namespace

std::unique_ptr<ggml_ends> llama_ends_read(const llama_model & model, const gguf_context * gguf, ggml_context * tensors, llama_file & file) {
    const int64_t key = gguf_find_key(gguf, "adapter.vocab_size");
    if (key < 0) {
        return nullptr;
    }
    ends_reader::require(gguf_get_kv_type(gguf, key) == GGUF_TYPE_UINT32, "vocabulary");

    auto ends = std::make_unique<ggml_ends>();
    ends->n_vocab = gguf_get_val_u32(gguf, key);
    ends_reader::require(ends->n_vocab > 0 && ends->n_vocab <= model.vocab.n_tokens(), "vocabulary");

    ends_reader reader = { gguf, tensors, file };
    reader.read_end("ends.input",  model.tok_embd, model.vocab.n_tokens(), ends->input);
    reader.read_end("ends.output", model.output,   ends->n_vocab,          ends->output);
    return ends;
}

void llama_ends_fill(ggml_ends_batch & batch, const llama_ubatch & ubatch, const std::vector<const ggml_ends *> & by_seq) {
    batch = {};
    for (uint32_t i = 0; i < ubatch.n_tokens; ++i) {
        const ggml_ends * ends = by_seq[ubatch.seq_id[i][0]];
        batch.of_token.push_back(ends);
        if (ubatch.token) {
            batch.tokens.push_back(ubatch.token[i]);
        }
        if (ubatch.output && ubatch.output[i]) {
            batch.of_output.push_back(ends);
        }
    }
}

ggml_tensor * llama_ends_build_input(ggml_context * ctx, ggml_tensor * embeddings, ggml_ends_batch * batch) {
    static const ggml_custom_op_t op = ends_op(GGML_ENDS_INPUT_NAME);

    return ggml_custom_inplace(ctx, embeddings, nullptr, 0, op, GGML_N_TASKS_MAX, batch);
}

ggml_tensor * llama_ends_build_output(ggml_context * ctx, ggml_tensor * logits, ggml_tensor * inputs, int64_t n_vocab, ggml_ends_batch * batch) {
    static const ggml_custom_op_t op = ends_op(GGML_ENDS_OUTPUT_NAME);

    ggml_tensor * sources[] = { logits, ggml_is_contiguous(inputs) ? inputs : ggml_cont(ctx, inputs) };
    return ggml_custom_4d(ctx, GGML_TYPE_F32, n_vocab, logits->ne[1], 1, 1, sources, 2, op, GGML_N_TASKS_MAX, batch);
}
