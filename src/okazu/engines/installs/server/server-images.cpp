#include "server-images.h"

#include "common.h"

#include <algorithm>
#include <utility>

// In microseconds. A slice ends at the first matrix product that finishes after this long.
static constexpr int64_t SERVER_IMAGES_SLICE = 50000;

std::shared_ptr<server_images> server_images::of(const json & request, mtmd_context * mctx, server_tokens & prompt) {
    if (!request.contains("images")) {
        return nullptr;
    }
    const json & given  = request.at("images");
    const auto   images = std::make_shared<server_images>();

    images->lora_path = json_value(given, "lora", std::string());
    images->pixels.open(given.at("pixels").get<std::string>(), std::ios::binary);

    server_tokens whole(llama_tokens(), true);
    const auto copy_until = [&](size_t end) {
        if (end < whole.size() || end > prompt.size()) {
            throw std::runtime_error("the tiles overlap, or lie outside the prompt");
        }
        while (whole.size() < end) {
            whole.push_back(prompt[whole.size()]);
        }
    };

    size_t offset = 0;
    for (const json & each : given.at("tiles")) {
        const size_t start = each.at("start").get<size_t>();
        const tile   own   = { each.at("width").get<int>(), each.at("height").get<int>(), offset };
        const auto   chunk = mtmd_tile_chunk(mctx, own.width, own.height, each.at("id").get<std::string>());
        if (mtmd_input_chunk_get_n_tokens(chunk.get()) != each.at("count").get<size_t>()) {
            throw std::runtime_error("the encoder makes another number of tokens of this tile");
        }
        copy_until(start);
        whole.push_back(chunk.get());
        images->by_start[start] = own;
        offset += (size_t) 3*own.width*own.height;
    }
    if (whole.size() >= prompt.size()) {
        throw std::runtime_error("a prompt must end with text");
    }
    copy_until(prompt.size());
    prompt = std::move(whole);
    return images;
}

std::vector<float> server_images::encode(mtmd_context * mctx, size_t start) {
    const tile & own = by_start.at(start);

    std::vector<uint8_t> rgb((size_t) 3*own.width*own.height);
    if (!pixels.seekg(own.offset).read((char *) rgb.data(), rgb.size())) {
        throw std::runtime_error("cannot read the pixels of a tile");
    }
    if (!lora && !lora_path.empty()) {
        lora = mtmd_tile_lora(mctx, lora_path);
    }
    return mtmd_tile_encode(mctx, own.width, own.height, rgb, lora.get());
}

server_image_reader::server_image_reader() : thread([this] { work(); }) {}

server_image_reader::~server_image_reader() {
    while (!waiting.empty()) {
        leave(waiting.front());
    }
    is_ending = true;
    resume();
    thread.join();
}

void server_image_reader::work() {
    for (bool goes_on = true; goes_on;) {
        std::unique_lock<std::mutex> held(lock);
        changed.wait(held, [this] { return is_running; });
        held.unlock();

        if ((goes_on = !is_ending)) {
            try {
                job();
            } catch (...) {
                failure = std::current_exception();
            }
            job = nullptr;
        }

        held.lock();
        is_running = false;
        changed.notify_all();
    }
}

// until the job pauses or ends
void server_image_reader::resume() {
    std::unique_lock<std::mutex> held(lock);
    deadline   = ggml_time_us() + SERVER_IMAGES_SLICE;
    is_running = true;
    changed.notify_all();
    changed.wait(held, [this] { return !is_running; });
}

bool server_image_reader::on_node(ggml_tensor * node, bool ask, void * reader) {
    auto & self = *(server_image_reader *) reader;
    if (std::this_thread::get_id() != self.thread.get_id()) {
        return !ask;
    }
    if (ask) {
        return node->op == GGML_OP_MUL_MAT || node->op == GGML_OP_FLASH_ATTN_EXT;
    }
    if (!self.is_cancelled && ggml_time_us() > self.deadline) {
        std::unique_lock<std::mutex> held(self.lock);
        self.is_running = false;
        self.changed.notify_all();
        self.changed.wait(held, [&] { return self.is_running; });
    }
    return !self.is_cancelled;
}

bool server_image_reader::advance(int slot, mtmd_context * mctx, llama_context * ctx, server_images & images, const server_tokens & prompt, size_t start, llama_pos pos) {
    if (std::find(waiting.begin(), waiting.end(), slot) == waiting.end()) {
        waiting.push_back(slot);
    }
    if (waiting.front() != slot || !std::exchange(has_room, false)) {
        return false;
    }
    if (job || embeddings.empty()) {
        if (!job) {
            job = [this, mctx, &images, start] { embeddings = images.encode(mctx, start); };
        }
        resume();
        if (failure) {
            std::rethrow_exception(failure);
        }
        return false;
    }
    const bool is_whole = decode(slot, mctx, ctx, prompt.find_chunk(start).get(), pos);
    if (is_whole) {
        leave(slot);
    }
    return is_whole;
}

// as many of the tile's tokens as a step would read of a prompt
bool server_image_reader::decode(int slot, mtmd_context * mctx, llama_context * ctx, const mtmd_input_chunk * chunk, llama_pos pos) {
    const size_t count = mtmd_input_chunk_get_n_tokens(chunk), width = embeddings.size()/count;
    const size_t end   = std::min<size_t>(count, n_decoded + llama_n_ubatch(ctx));

    const bool is_causal = !mtmd_decode_use_non_causal(mctx, chunk);
    if (!is_causal && end < count) {
        throw std::runtime_error("an image's tokens must fit in one step: raise --batch-size and --ubatch-size");
    }

    common_batch batch(ctx);
    for (; n_decoded < end; ++n_decoded) {
        const auto      at = mtmd_image_tokens_get_decoder_pos(mtmd_input_chunk_get_tokens_image(chunk), pos, n_decoded);
        const llama_pos places[GGML_MROPE_SECTIONS] = { (llama_pos) at.t, (llama_pos) at.y, (llama_pos) at.x, (llama_pos) at.z };
        batch.add_embd({ embeddings.data() + n_decoded*width, 1, width }, places, slot, false);
    }
    llama_set_causal_attn(ctx, is_causal);
    const int status = llama_process(ctx, LLAMA_PROCESS_TYPE_DECODE, batch.get());
    llama_set_causal_attn(ctx, true);
    if (status != 0) {
        throw std::runtime_error("the model could not read an image's tokens");
    }
    return end == count;
}

void server_image_reader::leave(int slot) {
    if (!waiting.empty() && waiting.front() == slot) {
        if (job) {
            is_cancelled = true;
            resume();
            is_cancelled = false;
        }
        embeddings = {};
        failure    = nullptr;
        n_decoded  = 0;
    }
    waiting.erase(std::remove(waiting.begin(), waiting.end(), slot), waiting.end());
}
