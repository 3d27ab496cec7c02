// An adapter's own embeddings and output layer, from its file to the graph. See ggml-cpu/ends.h.
//
// The file has them as the tensors ends.{input,output}.{by_token,by_width,ids,rows}, with the size of
// the adapter's vocabulary in adapter.vocab_size.
#pragma once

#include "../ggml/src/ggml-cpu/ends.h"

#include <memory>

struct gguf_context;
struct llama_file;
struct llama_model;
struct llama_ubatch;

// Null for an adapter that leaves both as they are. It throws if they do not fit the model.
std::unique_ptr<ggml_ends> llama_ends_read(const llama_model & model, const gguf_context * gguf, ggml_context * tensors, llama_file & file);

void llama_ends_fill(ggml_ends_batch & batch, const llama_ubatch & ubatch, const std::vector<const ggml_ends *> & by_seq);

ggml_tensor * llama_ends_build_input(ggml_context * ctx, ggml_tensor * embeddings, ggml_ends_batch * batch);

ggml_tensor * llama_ends_build_output(ggml_context * ctx, ggml_tensor * logits, ggml_tensor * inputs, int64_t n_vocab, ggml_ends_batch * batch);
