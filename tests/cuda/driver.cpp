// A made-up NVIDIA driver, which runs the kernels' source on the CPU. It checks our side of the work,
// not a card's: it neither reads the PTX nor says anything about speed.
//
// Queued work runs as late as it may, so that a missing wait shows. New and freed memory holds NaNs.
// MADE_UP_CARD_FAILS_AFTER=N fails the launch after the Nth, and MADE_UP_CARD_SKIPS=KERNEL skips one.
// With MADE_UP_CARD_FAILS_AGAIN, it does so each time that it has been opened.
// MADE_UP_CARD_BYTES is its size, and MADE_UP_CARD_GRAIN what each allocation is rounded up to.
// MADE_UP_CARD_PINS is the most bytes that it pins, as under WSL2.

#include <cstdlib>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <utility>

#include "threads.h"

#include "../../src/compute/cuda/source/kernels.cuh"

enum Outcome { SUCCESS = 0, INVALID = 1, OUT_OF_MEMORY = 2, NOT_FOUND = 500, NOT_READY = 600, LAUNCH_FAILED = 719 };

static size_t setting(const char* name, size_t usual) { return getenv(name) ? atol(getenv(name)) : usual; }

static const size_t CARD_BYTES = setting("MADE_UP_CARD_BYTES", 4ull << 30), GRAIN = setting("MADE_UP_CARD_GRAIN", 1);
static const size_t MOST_PINNED_BYTES = setting("MADE_UP_CARD_PINS", 1ull << 50);
static size_t pinned_bytes;
// What allocations take, and the most that they have taken since the pool was trimmed.
static size_t used_bytes, reserved_bytes;

static size_t taken_by(size_t bytes) { return (bytes + GRAIN - 1) / GRAIN * GRAIN; }

typedef std::function<void()> Work;

struct Stream {
    std::deque<Work> queue;
    size_t added = 0, done = 0;

    Outcome add(Work work) {
        queue.push_back(std::move(work)), added++;
        return SUCCESS;
    }

    Outcome run_until(size_t count) {
        for (; done < count; done++) {
            queue.front()();
            queue.pop_front();
        }
        return SUCCESS;
    }
};

struct Event {
    Stream* stream;
    size_t count;
    int queries;

    Outcome pass() const { return stream ? stream->run_until(count) : SUCCESS; }
};

// Copies a launch's arguments.
typedef std::function<Work(void**)> Kernel;

template <class... Parameters, size_t... At>
static Work bind_arguments(void (*kernel)(Parameters...), void** arguments, std::index_sequence<At...>) {
    return std::bind(kernel, *(Parameters*)arguments[At]...);
}

template <class... Parameters>
static Kernel wrap(void (*kernel)(Parameters...)) {
    return [=](void** arguments) { return bind_arguments(kernel, arguments, std::index_sequence_for<Parameters...>()); };
}

#define NAMED(kernel) {#kernel, wrap(kernel)}
static std::map<std::string, Kernel> kernels = {
    NAMED(add), NAMED(bf16_narrow), NAMED(bf16_wide), NAMED(choose_positions), NAMED(combine), NAMED(copy_rows),
    NAMED(delta_rule), NAMED(gate), NAMED(gather), NAMED(int8_narrow), NAMED(int8_wide), NAMED(layer_norm),
    NAMED(merge_spans), NAMED(mix), NAMED(mxfp4_exact_narrow), NAMED(mxfp4_exact_wide), NAMED(mxfp4_narrow),
    NAMED(mxfp4_wide), NAMED(quantize), NAMED(rms_norm), NAMED(route), NAMED(scatter), NAMED(score_positions),
    NAMED(situ), NAMED(sum_spans), NAMED(turn_expert), NAMED(turn_int8),
    NAMED(attend_grouped), NAMED(likeliest), NAMED(rotate_pairs), NAMED(swiglu),
    NAMED(attend_all), NAMED(bf16_tiled), NAMED(gelu_tanh), NAMED(store_heads),
};

static std::mutex one_at_a_time;
// By their starts.
static std::map<const void*, size_t> allocated, pinned;

static bool is_within(const std::map<const void*, size_t>& ranges, const void* start, size_t bytes) {
    auto after = ranges.upper_bound(start);
    return after != ranges.begin() && (const char*)start + bytes <= (const char*)std::prev(after)->first + std::prev(after)->second;
}

#define CALL(name, parameters, ...)                 \
    extern "C" __attribute__((visibility("default"))) Outcome name parameters { \
        std::lock_guard<std::mutex> lock(one_at_a_time); \
        __VA_ARGS__;                                \
        return SUCCESS;                             \
    }

CALL(cuInit, (unsigned))
CALL(cuDriverGetVersion, (int* version), *version = 12040)
CALL(cuDeviceGetCount, (int* count), *count = 1)
CALL(cuDeviceGet, (int* device, int), *device = 0)
CALL(cuDeviceGetName, (char* name, int, int), strcpy(name, "made-up card"))
CALL(cuDeviceTotalMem_v2, (size_t* bytes, int), *bytes = CARD_BYTES)
// Compute capability 7.5, with memory pools.
CALL(cuDeviceGetAttribute, (int* value, int what, int), *value = what == 75 ? 7 : what == 76 ? 5 : what == 115)
static int context_holders;
static long launches;
CALL(cuDevicePrimaryCtxRetain, (void** context, int), *context = &kernels, context_holders++)
CALL(cuDevicePrimaryCtxRelease_v2, (int), {
    if (--context_holders > 0) return SUCCESS;
    if (!pinned.empty()) abort();
    allocated.clear();
    used_bytes = reserved_bytes = 0;
    if (getenv("MADE_UP_CARD_FAILS_AGAIN")) launches = 0;
})
CALL(cuCtxSetCurrent, (void*))
CALL(cuGetErrorString, (Outcome outcome, const char** text), *text = outcome == OUT_OF_MEMORY ? "out of memory" : "made-up failure")
CALL(cuModuleLoadData, (void** module, const void*), *module = &kernels)
CALL(cuModuleUnload, (void*))
CALL(cuModuleGetFunction, (Kernel** kernel, void*, const char* name), if (!kernels.count(name)) return NOT_FOUND; *kernel = &kernels[name])

CALL(cuStreamCreate, (Stream** stream, unsigned), *stream = new Stream)
CALL(cuStreamDestroy_v2, (Stream* stream), delete stream)
CALL(cuStreamSynchronize, (Stream* stream), stream->run_until(stream->added))
CALL(cuStreamWaitEvent, (Stream* stream, Event* event, unsigned), stream->add([then = *event] { then.pass(); }))
CALL(cuEventCreate, (Event** event, unsigned), *event = new Event{})
CALL(cuEventDestroy_v2, (Event* event), delete event)
CALL(cuEventRecord, (Event* event, Stream* stream), *event = {stream, stream->added, 0})
CALL(cuEventSynchronize, (Event* event), event->pass())
CALL(cuEventQuery, (Event* event), return event->queries++ < 2 ? NOT_READY : event->pass())

CALL(cuMemGetInfo_v2, (size_t* free, size_t* total), *free = CARD_BYTES - reserved_bytes, *total = CARD_BYTES)
CALL(cuDeviceGetDefaultMemPool, (void** pool, int), *pool = &kernels)
CALL(cuMemPoolSetAttribute, (void*, int, void*))
CALL(cuMemPoolTrimTo, (void*, size_t), reserved_bytes = used_bytes)
CALL(cuMemHostRegister_v2, (void* start, size_t bytes, unsigned), {
    if (pinned_bytes + bytes > MOST_PINNED_BYTES) return OUT_OF_MEMORY;
    if (!pinned.emplace(start, bytes).second) return INVALID;
    pinned_bytes += bytes;
})
CALL(cuMemHostUnregister, (void* start), pinned_bytes -= pinned.at(start), pinned.erase(start))
CALL(cuMemHostGetDevicePointer_v2, (void** address, void* start, unsigned), if (!is_within(pinned, start, 1)) abort(); *address = start)

// A guard after each allocation must still be whole when that is freed.
const size_t GUARD_BYTES = 256;

CALL(cuMemAllocAsync, (void** address, size_t bytes, Stream*), {
    if (used_bytes + taken_by(bytes) > CARD_BYTES || posix_memalign(address, 256, bytes + GUARD_BYTES)) return OUT_OF_MEMORY;
    memset(*address, 0xff, bytes + GUARD_BYTES);
    allocated[*address] = bytes;
    reserved_bytes = max(reserved_bytes, used_bytes += taken_by(bytes));
})

CALL(cuMemFreeAsync, (unsigned char* address, Stream* stream), {
    size_t bytes = allocated.at(address);
    allocated.erase(address), used_bytes -= taken_by(bytes);
    stream->add([=] {
        if (std::count(address + bytes, address + bytes + GUARD_BYTES, 0xff) != GUARD_BYTES) abort();
        memset(address, 0xff, bytes), free(address);
    });
})

CALL(cuMemsetD32Async, (unsigned* to, unsigned value, size_t count, Stream* stream), {
    if (!is_within(allocated, to, 4 * count)) return INVALID;
    stream->add([=] { std::fill_n(to, count, value); });
})

// Pinned memory is read when the copy's turn comes, and any other at once. No copy may leave its pin.
CALL(cuMemcpyHtoDAsync_v2, (char* to, const char* from, size_t bytes, Stream* stream), {
    if (!is_within(allocated, to, bytes)) return INVALID;
    if (is_within(pinned, from, bytes)) return stream->add([=] { memcpy(to, from, bytes); });
    if (bytes > 0 && is_within(pinned, from, 1)) return INVALID;
    stream->add([=, staged = std::vector<char>(from, from + bytes)] { std::copy(staged.begin(), staged.end(), to); });
})

CALL(cuMemcpyDtoHAsync_v2, (char* to, const char* from, size_t bytes, Stream* stream), {
    if (!is_within(allocated, from, bytes)) return INVALID;
    stream->run_until(stream->added);
    std::copy_n(from, bytes, to);
})

CALL(cuMemcpyDtoDAsync_v2, (char* to, const char* from, size_t bytes, Stream* stream), stream->add([=] { memcpy(to, from, bytes); }))

CALL(cuLaunchKernel, (Kernel* kernel, unsigned x, unsigned y, unsigned z, unsigned threads, unsigned, unsigned, unsigned,
                      Stream* stream, void** arguments, void**), {
    static const char *fails_after = getenv("MADE_UP_CARD_FAILS_AFTER"), *skipped = getenv("MADE_UP_CARD_SKIPS");
    if (fails_after && launches++ == atol(fails_after)) return LAUNCH_FAILED;
    if (skipped && kernel == &kernels.at(skipped)) return SUCCESS;
    if (!x || !y || !z || max(y, z) > 65535 || threads % 32 || threads > 1024) return INVALID;
    stream->add([=, body = (*kernel)(arguments)] {
        gridDim = {x, y, z}, blockDim = {threads, 1, 1};
        for (blockIdx.z = 0; blockIdx.z < z; blockIdx.z++)
            for (blockIdx.y = 0; blockIdx.y < y; blockIdx.y++)
                for (blockIdx.x = 0; blockIdx.x < x; blockIdx.x++) run_block(body);
    });
})
