// mtmd.cpp includes this at its end, because it keeps its structs to itself.
#pragma once

#include "clip-lora.h"
#include "clip-model.h"
#include "mtmd-tiles.h"

mtmd::input_chunk_ptr mtmd_tile_chunk(mtmd_context * ctx, int width, int height, const std::string & id) {
    if (!ctx || !ctx->ctx_v) {
        throw std::runtime_error("this server has no image encoder");
    }
    const clip_hparams & hparams = *clip_get_hparams(ctx->ctx_v);

    const int step = hparams.patch_size*std::max(1, hparams.n_merge);
    if (width < step || height < step || width%step != 0 || height%step != 0) {
        throw std::runtime_error("the sides of a tile must be multiples of " + std::to_string(step));
    }
    clip_image_f32 tile;
    tile.set_size({ width, height }, true, false);

    const bool has_grid = mtmd_decode_use_mrope(ctx);

    auto tokens = std::make_unique<mtmd_image_tokens>();
    tokens->nx  = has_grid ? clip_n_output_tokens_x(ctx->ctx_v, &tile) : clip_n_output_tokens(ctx->ctx_v, &tile);
    tokens->ny  = has_grid ? clip_n_output_tokens_y(ctx->ctx_v, &tile) : 1;
    tokens->pos = ctx->pos_type;
    tokens->id  = id;
    tokens->batch_f32.entries.push_back(std::move(tile));
    return mtmd::input_chunk_ptr(new mtmd_input_chunk { MTMD_INPUT_CHUNK_TYPE_IMAGE, {}, std::move(tokens), nullptr });
}

std::shared_ptr<clip_lora> mtmd_tile_lora(mtmd_context * ctx, const std::string & path) {
    return std::make_shared<clip_lora>(path, clip_get_backend(ctx->ctx_v));
}

std::vector<float> mtmd_tile_encode(mtmd_context * ctx, int width, int height, const std::vector<uint8_t> & rgb, clip_lora * lora) {
    const clip_hparams & hparams = *clip_get_hparams(ctx->ctx_v);

    std::vector<float> values(rgb.size());
    for (size_t i = 0; i < rgb.size(); ++i) {
        values[i] = (rgb[i]/255.0f - hparams.image_mean[i%3])/hparams.image_std[i%3];
    }
    clip_image_f32_batch batch;
    clip_image_f32 & tile = batch.entries.emplace_back();
    tile.set_size({ width, height }, true, false);
    tile.cpy_buf(values);

    std::vector<float> embeddings((size_t) ctx->n_embd_out()*clip_n_output_tokens(ctx->ctx_v, &tile));

    clip_encode_params params;
    params.n_threads = ctx->n_threads;
    params.imgs      = &batch;
    params.out_embd  = &embeddings;
    params.lora      = lora;
    if (!clip_encode(ctx->ctx_v, &params)) {
        throw std::runtime_error("the image encoder could not allocate or run its graph");
    }
    if (lora) {
        lora->check_used();
    }
    return embeddings;
}
