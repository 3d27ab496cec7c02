// Guesses at how an answer goes on, which the model checks in the step that it takes anyway.
//
// They come from the phrases that the request brings, from its own prompt and answer, and from its
// grammar. A drafter lasts for one request, so nothing passes from one request to another.
#pragma once

#include "llama.h"

#include <string>
#include <vector>

struct llama_grammar;

constexpr int SERVER_DRAFTS_MOST      = 15; // tokens for one sequence in a step
constexpr int SERVER_DRAFTS_MOST_STEP = 40; // and for all of them

struct server_drafts_params {
    // what a step costs before its first token, counted in tokens; negative for no drafts
    float pass_cost = -1;

    // texts that are common in this model's answers, with how often each comes
    std::vector<std::pair<std::string, int>> phrases;
};

class server_drafter {
public:
    server_drafter(const llama_vocab * vocab, const server_drafts_params & params, const std::vector<llama_token> & prompt);

    // the answer's next token, drafted or not
    void observe(llama_token token);

    // Draft up to `most` tokens that are worth their cost in a step for `sequences`.
    // The grammar may be null, and is left as it was.
    void propose(llama_grammar * grammar, int most, int sequences);

    // cut the drafts down to their likeliest `room` tokens
    static void share(const std::vector<server_drafter *> & drafters, int room);

    std::vector<llama_token> draft;

private:
    enum source { FORCED, COMMON, COMMON_BRIEFLY, COPY_OF_NUMBER, COPY_6, COPY_12, COPY_24, SOURCES };

    struct guess {
        char   byte   = 0;
        float  chance = 0; // as its source sees it
        source from   = FORCED;
    };

    // how often a source has been right in this answer, and how often it expected to be
    struct record {
        float hits = 0, expected = 0;
    };

    struct copy {
        size_t at = 0, length = 0;
        bool   is_number = false;
    };

    std::string piece(llama_token token) const;
    float       trust(source from) const;
    float       chance(size_t start, size_t end) const;
    copy        earlier() const;
    guess       common(const std::string & said) const;
    void        predict(llama_grammar * grammar);

    const llama_vocab * vocab;
    float               pass_cost;

    std::string      phrases; // each between two zero bytes
    std::vector<int> counts;  // of the phrase that each of those bytes is in

    std::string text; // the prompt and the answer so far
    size_t      answer_start;

    std::vector<guess> guesses;
    size_t             confirmed = 0; // how many of them the answer has followed
    std::vector<float> chances;       // that the draft is right up to each of its tokens
    record             records[SOURCES];
};
