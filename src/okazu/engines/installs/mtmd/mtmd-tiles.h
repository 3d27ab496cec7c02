// Images that the caller has resized and cut already, so that the encoder reads those very pixels.
#pragma once

#include "mtmd.h"

#include <memory>
#include <string>
#include <vector>

class clip_lora;

// It has the tile's size and id, and none of its pixels. All three throw where they fail.
MTMD_API mtmd::input_chunk_ptr mtmd_tile_chunk(mtmd_context * ctx, int width, int height, const std::string & id);

MTMD_API std::shared_ptr<clip_lora> mtmd_tile_lora(mtmd_context * ctx, const std::string & path);

// `rgb` has three bytes for each pixel, row by row. The result has a row for each token.
MTMD_API std::vector<float> mtmd_tile_encode(mtmd_context * ctx, int width, int height, const std::vector<uint8_t> & rgb, clip_lora * lora);
