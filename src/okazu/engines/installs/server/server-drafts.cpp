// The guessing is in bytes, since a word is other tokens in an answer's quotes than in a prompt.

#include "server-drafts.h"

#include "common.h"
#include "server-common.h"
#include "src/llama-grammar.h"

#include <algorithm>

namespace {

constexpr size_t MOST_CONTEXT = 24, MOST_BYTES = 96;

// what reading a sequence's cache and adapter adds to a step, counted in tokens
constexpr float SEQUENCE_COST = 0.4f;

// how often each source's next token is right, until the answer shows otherwise
constexpr float USUAL[] = { 0.9f, 0.95f, 0.6f, 0.6f, 0.2f, 0.45f, 0.75f };
constexpr float USUAL_WEIGHT = 2, MEMORY = 0.95f;

// an ambiguous grammar can double its stacks with each character
constexpr size_t MOST_STACKS = 64;

bool is_digit(char c) { return c >= '0' && c <= '9'; }
bool is_blank(char c) { return c == ' ' || c == '\n' || c == '\t' || c == '\r'; }

// how many bytes before `end` are the last ones of `said`
size_t matched(const std::string & in, size_t end, const std::string & said) {
    const size_t most = std::min({ end, said.size(), MOST_CONTEXT });
    size_t n = 0;
    while (n < most && in[end - 1 - n] == said[said.size() - 1 - n]) {
        ++n;
    }
    return n;
}

// follows the guesses through a grammar, and then puts it back
class grammar_walk {
public:
    explicit grammar_walk(llama_grammar * given) {
        if (given && !given->awaiting_trigger && given->partial_utf8.n_remain == 0 && given->stacks.size() <= MOST_STACKS) {
            grammar = given;
            start   = given->stacks;
            is_on   = true;
        }
    }

    ~grammar_walk() {
        if (grammar) {
            grammar->stacks = std::move(start);
        }
    }

    // the only character that may come next, blanks aside; or 0
    char forced() const {
        uint32_t only = 0;
        for (size_t i = 0; is_on && i < grammar->stacks.size(); ++i) {
            if (grammar->stacks[i].empty()) {
                return 0;
            }
            const llama_grammar_element * next = grammar->stacks[i].back();
            if (next->type != LLAMA_GRETYPE_CHAR || next->value > 127 || next[1].type == LLAMA_GRETYPE_CHAR_RNG_UPPER) {
                return 0;
            }
            if (is_blank(next->value)) {
                continue;
            }
            if (next[1].type == LLAMA_GRETYPE_CHAR_ALT || (only && only != next->value)) {
                return 0;
            }
            only = next->value;
        }
        return only;
    }

    bool take(char byte) {
        is_on = is_on && (unsigned char) byte < 128 && grammar->stacks.size() <= MOST_STACKS;
        if (!is_on) {
            return true;
        }
        llama_grammar_stacks before = grammar->stacks;
        llama_grammar_accept(grammar, byte);
        if (grammar->stacks.empty()) {
            grammar->stacks = std::move(before);
            return false;
        }
        return true;
    }

private:
    llama_grammar *      grammar = nullptr;
    llama_grammar_stacks start;
    bool                 is_on = false;
};

} // namespace

server_drafter::server_drafter(const llama_vocab * vocab, const server_drafts_params & params, const std::vector<llama_token> & prompt) :
    vocab(vocab), pass_cost(params.pass_cost), phrases(1, 0), counts(1, 0) {
    for (const auto & [phrase, count] : params.phrases) {
        phrases += phrase + '\0';
        counts.resize(phrases.size(), count);
    }
    for (const llama_token token : prompt) {
        text += piece(token);
    }
    answer_start = text.size();
}

// no guess runs past a control token
std::string server_drafter::piece(llama_token token) const {
    const std::string found = common_token_to_piece(vocab, token, false);
    return found.empty() ? std::string(1, 0) : found;
}

float server_drafter::trust(source from) const {
    return std::min(0.98f, (records[from].hits + USUAL_WEIGHT*USUAL[from])/(records[from].expected + USUAL_WEIGHT));
}

float server_drafter::chance(size_t start, size_t end) const {
    float all = 1;
    for (size_t i = start; i < std::min(end, guesses.size()); ++i) {
        all *= guesses[i].chance;
    }
    return all;
}

// A guess is judged even where it was not drafted. So a source that misses costs nothing until it hits again.
void server_drafter::observe(llama_token token) {
    const std::string said = piece(token);
    text += said;
    if (confirmed >= guesses.size()) {
        return;
    }
    const size_t end = confirmed + said.size();
    const bool   hit = end <= guesses.size() && std::equal(said.begin(), said.end(), guesses.begin() + confirmed, [](char c, const guess & g) { return c == g.byte; });

    record & of = records[guesses[confirmed].from];
    of.hits     = of.hits*MEMORY + hit;
    of.expected = of.expected*MEMORY + chance(confirmed, end);
    confirmed   = hit ? end : guesses.size();
}

// the latest of the longest earlier places that the text ends like; or else the number that it has begun
server_drafter::copy server_drafter::earlier() const {
    size_t digits = 0;
    while (digits < text.size() && is_digit(text[text.size() - 1 - digits])) {
        ++digits;
    }
    copy longest, number;
    for (size_t end = text.size() - 1; end > 0 && longest.length < MOST_CONTEXT; --end) {
        if (text[end - 1] != text.back()) {
            continue;
        }
        const size_t length = matched(text, end, text);
        if (length > longest.length) {
            longest = { end, length, false };
        }
        if (digits && !number.is_number && length >= digits && is_digit(text[end]) && (end == digits || !is_digit(text[end - digits - 1]))) {
            number = { end, length, true };
        }
    }
    return longest.length >= 6 ? longest : number;
}

// A text comes as often as the commonest phrase that holds it.
server_drafter::guess server_drafter::common(const std::string & said) const {
    struct { int all = 0, best = 0; char next = 0; } by_length[MOST_CONTEXT + 1], found;

    for (size_t at = phrases.find(said.back()); said.back() && at != std::string::npos; at = phrases.find(said.back(), at + 1)) {
        auto & of = by_length[matched(phrases, at + 1, said)];
        of.all = std::max(of.all, counts[at]);
        if (phrases[at + 1] && counts[at] > of.best) {
            of.best = counts[at];
            of.next = phrases[at + 1];
        }
    }
    guess likeliest;
    for (size_t length = MOST_CONTEXT; length >= 2; --length) {
        found.all = std::max(found.all, by_length[length].all);
        if (by_length[length].best > found.best) {
            found.best = by_length[length].best;
            found.next = by_length[length].next;
        }
        const guess next = { found.next, found.best/(found.all + 1.0f), length >= std::min<size_t>(4, said.size()) ? COMMON : COMMON_BRIEFLY };
        if (next.chance*trust(next.from) > likeliest.chance*trust(likeliest.from)) {
            likeliest = next;
        }
    }
    return likeliest;
}

void server_drafter::predict(llama_grammar * grammar) {
    grammar_walk walk(grammar);
    std::string  said = text.substr(std::max(answer_start, text.size() - std::min(text.size(), MOST_CONTEXT)));
    copy         from = earlier();

    guesses.clear();
    confirmed = 0;
    for (float all = 1; all > 0.05f && guesses.size() < MOST_BYTES; all *= guesses.back().chance) {
        std::vector<guess> options = { common(said) };
        if (from.length && from.at < text.size() && (!from.is_number || is_digit(text[from.at]))) {
            // a match that only the guesses have made long is no better for it
            options.push_back({ text[from.at], 1, from.is_number ? COPY_OF_NUMBER : from.length < 12 ? COPY_6 : from.length < 24 ? COPY_12 : COPY_24 });
        }
        if (const char only = walk.forced()) {
            // where JSON may have a blank, models mostly put one after these
            if (said.back() == ':' || said.back() == ',') {
                options.push_back({ ' ', 1, FORCED });
            }
            options.push_back({ only, 1, FORCED });
        }
        std::stable_sort(options.begin(), options.end(), [&](const guess & a, const guess & b) { return a.chance*trust(a.from) > b.chance*trust(b.from); });
        const auto chosen = std::find_if(options.begin(), options.end(), [&](const guess & g) { return g.byte && walk.take(g.byte); });
        if (chosen == options.end()) {
            break;
        }
        guesses.push_back(*chosen);
        said += chosen->byte;
        if (from.length && from.at < text.size() && text[from.at] == chosen->byte) {
            ++from.at;
        } else {
            from = {};
        }
    }
}

void server_drafter::propose(llama_grammar * grammar, int most, int sequences) {
    draft.clear();
    chances.clear();
    predict(grammar);

    // a drafted token costs one, and if it is right, saves one sequence's share of a step
    const float least = std::max(0.3f, sequences/(pass_cost + sequences*(1 + SEQUENCE_COST)));
    if (guesses.empty() || most <= 0 || guesses[0].chance*trust(guesses[0].from) < least) {
        return;
    }

    // The text's last word goes along, so that the guess is cut into tokens as the model would cut it.
    // A tokenizer may put a blank before it all, so the tokens are placed from the end.
    size_t start = text.size() - std::min<size_t>(text.size() - answer_start, 16);
    while (start < text.size() && (text[start] & 0xc0) == 0x80) {
        ++start;
    }
    std::string whole = text.substr(start);
    const size_t known = whole.size();
    for (const guess & each : guesses) {
        whole += each.byte;
    }
    whole.resize(validate_utf8(whole));
    if (whole.size() <= known || !is_valid_utf8(whole)) {
        return;
    }
    std::vector<llama_token> tokens;
    try {
        tokens = common_tokenize(vocab, whole, false, false);
    } catch (const std::exception &) {
        return; // well-formed bytes may still be no character
    }

    std::vector<size_t> ends;
    size_t first = tokens.size(), left = whole.size() - known;
    while (left > 0) {
        const std::string each = first > 0 ? piece(tokens[--first]) : "";
        if (each.empty() || each.size() > left || whole.compare(known + left - each.size(), each.size(), each) != 0) {
            return;
        }
        ends.insert(ends.begin(), left);
        left -= each.size();
    }
    if (guesses.size() == MOST_BYTES || is_blank(whole.back())) {
        ends.pop_back(); // it may be only the start of a token
    }

    float all = 1;
    for (size_t i = 0, at = 0; i < ends.size() && (int) i < most; at = ends[i++]) {
        all *= chance(at, ends[i])*std::min(trust(guesses[at].from), trust(guesses[ends[i] - 1].from));
        if (all < least) {
            break;
        }
        draft.push_back(tokens[first + i]);
        chances.push_back(all);
    }
}

void server_drafter::share(const std::vector<server_drafter *> & drafters, int room) {
    size_t total = 0;
    for (const server_drafter * each : drafters) {
        total += each->draft.size();
    }
    const auto last = [](const server_drafter * of) { return of->draft.empty() ? 2 : of->chances[of->draft.size() - 1]; };
    for (; (int) total > std::max(room, 0); --total) {
        (*std::min_element(drafters.begin(), drafters.end(), [&](auto * a, auto * b) { return last(a) < last(b); }))->draft.pop_back();
    }
}
