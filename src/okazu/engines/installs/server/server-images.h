// Images in a prompt of tokens, read with an adapter's LoRA, a slice at a time between the steps.
//
// A request's "images" has "pixels", the path of a file with each tile's RGB bytes in turn; "lora", the
// path of a file for mtmd/clip-lora.h, if there is one; and "tiles". Each of those has "width",
// "height", an "id" for the prompt cache, and the "start" and "count" of the tokens that it replaces.
#pragma once

#include "mtmd-tiles.h"
#include "server-common.h"

#include <condition_variable>
#include <deque>
#include <fstream>
#include <functional>
#include <mutex>
#include <thread>

struct server_images {
    struct tile {
        int    width, height;
        size_t offset;
    };

    std::map<size_t, tile>     by_start;
    std::ifstream              pixels;
    std::string                lora_path;
    std::shared_ptr<clip_lora> lora; // read with the first tile that is not cached

    // It puts a chunk for each tile into `prompt`. Null if the request has no images.
    static std::shared_ptr<server_images> of(const json & request, mtmd_context * mctx, server_tokens & prompt);

    std::vector<float> encode(mtmd_context * mctx, size_t start);
};

// The encoder has a thread of its own only so that it can stop in the middle of its graph. That thread
// and the server's never run at once. Slots take turns by the tile.
class server_image_reader {
public:
    server_image_reader();
    ~server_image_reader();

    // for mtmd_context_params::cb_eval, with the reader as its data
    static bool on_node(ggml_tensor * node, bool ask, void * reader);

    // a step of the server has room for one slice
    void begin_step() { has_room = true; }

    // One slice of the tile at `start`, if it is this slot's turn. True once all of it is in the
    // slot's cache, from `pos` on. It throws if that fails.
    bool advance(int slot, mtmd_context * mctx, llama_context * ctx, server_images & images, const server_tokens & prompt, size_t start, llama_pos pos);

    // whether the slot's cache holds a part of a tile, which must stay
    bool is_decoding(int slot) const { return n_decoded > 0 && waiting.front() == slot; }

    void leave(int slot);

private:
    void work();
    void resume();
    bool decode(int slot, mtmd_context * mctx, llama_context * ctx, const mtmd_input_chunk * chunk, llama_pos pos);

    std::deque<int> waiting; // the first has its turn
    bool            has_room = false;

    std::function<void()> job; // set until the tile is encoded
    std::vector<float>    embeddings;
    std::exception_ptr    failure;
    size_t                n_decoded = 0;

    bool    is_running = false, is_cancelled = false, is_ending = false;
    int64_t deadline   = 0;

    std::mutex              lock;
    std::condition_variable changed;
    std::thread             thread;
};
