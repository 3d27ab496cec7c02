#include "crowding.h"

#ifdef __linux__

#include "ggml.h"

#include <fcntl.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <climits>
#include <cmath>
#include <cstdio>
#include <mutex>

namespace {

// all times are in microseconds
constexpr int64_t WINDOW      =  100000; // several of the scheduler's slices
constexpr int64_t IDLE        =   20000; // of a gap between two graphs, no more than this counts
constexpr int64_t FIRST_PAUSE =  250000;
constexpr int64_t LAST_PAUSE  = 4000000;

// in cores: on an idle machine, many threads together wait this much merely to wake up
constexpr double NOISE = 0.25;

std::atomic<int64_t> waited{0}, ended{0};

struct own_wait {
    int     file = open("/proc/thread-self/schedstat", O_RDONLY | O_CLOEXEC);
    int64_t last = -1;

    ~own_wait() {
        if (file >= 0) {
            close(file);
        }
    }

    // since the last call; always 0 on a kernel that keeps no such count
    int64_t take() {
        char      text[96] = {};
        long long ran = 0, wait = 0;
        if (file < 0 || pread(file, text, sizeof(text) - 1, 0) <= 0 || sscanf(text, "%lld %lld", &ran, &wait) != 2) {
            return 0;
        }
        const int64_t before = last;
        last = wait/1000;
        return before < 0 ? 0 : last - before;
    }
};

} // namespace

int ggml_cpu_crowding_threads(int wanted) {
    static std::mutex lock;
    static int        limit = INT_MAX;
    static int64_t    began = 0, retry = 0, pause = FIRST_PAUSE;

    const std::lock_guard<std::mutex> held(lock);
    const int64_t now  = ggml_time_us();
    const int     used = std::min(limit, wanted);
    began = std::min(now, began + std::max<int64_t>(0, now - ended - IDLE));
    if (now - began >= WINDOW) {
        // while one thread waits, all do: so n threads gain nothing over n - 1 if they miss 1/n of a core
        const double missing = (double) waited.exchange(0)/(now - began);
        began = now;
        if (used > 1 && missing > std::max(0.8/used, NOISE)) {
            limit = std::max(1, used - (int) std::ceil(missing));
            retry = now + pause;
            pause = std::min(2*pause, LAST_PAUSE);
        } else if (used == wanted) {
            limit = INT_MAX;
            pause = FIRST_PAUSE;
        }
    }
    if (limit < wanted && now >= retry) {
        limit += (wanted - limit + 1)/2;
        began  = now;
        retry  = now + 2*WINDOW;
        waited = 0;
    }
    return std::min(limit, wanted);
}

void ggml_cpu_crowding_report(int ith) {
    thread_local own_wait own;
    waited += own.take();
    if (ith == 0) {
        ended = ggml_time_us();
    }
}

#else

int ggml_cpu_crowding_threads(int wanted) {
    return wanted;
}

void ggml_cpu_crowding_report(int) {}

#endif
