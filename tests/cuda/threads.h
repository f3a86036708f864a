// CUDA's threads on one core, so that the kernels' source runs without a card. Each thread of a block
// is a coroutine, which runs until it must wait for others. x86-64 only.

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <functional>
#include <vector>

#define __device__
#define __forceinline__ inline
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

using std::max;
using std::min;

// Their alignment is checked at run time, as a card would.
struct alignas(8) int2 { int x, y; };
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(16) float4 { float x, y, z, w; };
struct Index { unsigned x, y, z; };

static Index threadIdx, blockIdx, blockDim, gridDim;

extern "C" void switch_stacks(void** from, void* to);
asm(".text; switch_stacks: push %rbx; push %rbp; push %r12; push %r13; push %r14; push %r15;"
    "mov %rsp, (%rdi); mov %rsi, %rsp; pop %r15; pop %r14; pop %r13; pop %r12; pop %rbp; pop %rbx; ret");

// Lets its threads go on once all that have not ended are there.
struct Barrier {
    unsigned members, waiting, round;
    // By the parity of the round, since a thread may be one round ahead of the others.
    uint64_t offers[2][32];
    bool all[2];

    void open_if_complete() {
        if (waiting == members) waiting = 0, all[++round % 2] = true;
    }
};

const size_t STACK_BYTES = 32 << 10;
alignas(16) static char stacks[1024][STACK_BYTES];
static void *stack_pointers[1024], *scheduler;
static Barrier block_barrier, warp_barriers[32];
static const std::function<void()>* kernel_body;
static bool has_ended;

static void wait_at(Barrier& barrier) {
    unsigned round = barrier.round;
    barrier.waiting++;
    barrier.open_if_complete();
    while (barrier.round == round) switch_stacks(&stack_pointers[threadIdx.x], scheduler);
}

static void thread_main() {
    (*kernel_body)();
    for (Barrier* barrier : {&block_barrier, &warp_barriers[threadIdx.x / 32]}) barrier->members--, barrier->open_if_complete();
    has_ended = true;
    switch_stacks(&stack_pointers[threadIdx.x], scheduler);
}

// A warp runs as far as it can before the next, and every other block takes them backwards, so that a
// missing barrier shows.
static void run_block(const std::function<void()>& body) {
    static bool is_backwards;
    unsigned warps = blockDim.x / 32;
    kernel_body = &body, is_backwards = !is_backwards;
    block_barrier = {blockDim.x, 0, 0, {}, {true, true}};
    std::fill_n(warp_barriers, warps, Barrier{32, 0, 0, {}, {}});
    for (unsigned thread = 0; thread < blockDim.x; thread++) {
        // Staggered, so that the stacks' tops do not all fall into one set of the cache.
        void** top = (void**)(stacks[thread] + STACK_BYTES - thread % 32 * 128);
        top[-2] = (void*)thread_main;
        stack_pointers[thread] = top - 8;
    }
    while (block_barrier.members > 0) {
        for (unsigned turn = 0; turn < warps; turn++) {
            unsigned warp = is_backwards ? warps - 1 - turn : turn, round;
            do {
                round = warp_barriers[warp].round;
                for (threadIdx.x = 32 * warp; threadIdx.x < 32 * warp + 32; threadIdx.x++) {
                    if (!stack_pointers[threadIdx.x]) continue;
                    has_ended = false;
                    switch_stacks(&scheduler, stack_pointers[threadIdx.x]);
                    if (has_ended) stack_pointers[threadIdx.x] = nullptr;
                }
            } while (round != warp_barriers[warp].round);
        }
    }
}

template <class To, class From>
static To bits_as(From from) {
    To to = {};
    memcpy(&to, &from, min(sizeof to, sizeof from));
    return to;
}

// What each lane of the warp has offered.
static const uint64_t* exchange(uint64_t offer) {
    Barrier& barrier = warp_barriers[threadIdx.x / 32];
    uint64_t* offers = barrier.offers[barrier.round % 2];
    offers[threadIdx.x % 32] = offer;
    wait_at(barrier);
    return offers;
}

static void __syncthreads() { wait_at(block_barrier); }
static void __syncwarp() { exchange(0); }

static bool __syncthreads_and(bool holds) {
    bool& all = block_barrier.all[block_barrier.round % 2];
    all &= holds;
    __syncthreads();
    return all;
}

template <class T>
static T __shfl_xor_sync(unsigned, T value, int mask) {
    return bits_as<T>(exchange(bits_as<uint64_t>(value))[threadIdx.x % 32 ^ mask]);
}

static unsigned __ballot_sync(unsigned, bool holds) {
    const uint64_t* offers = exchange(holds);
    unsigned ballot = 0;
    for (int lane = 0; lane < 32; lane++) ballot |= offers[lane] << lane;
    return ballot;
}

static bool __any_sync(unsigned lanes, bool holds) { return __ballot_sync(lanes, holds); }

static void multiply_8x8x16(int2& c, unsigned a, unsigned b) {
    const int8_t(*lanes)[8] = (const int8_t(*)[8])exchange(a | (uint64_t)b << 32);
    int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int k = 0; k < 16; k++) {
        int of_a = lanes[4 * g + k / 4][k % 4];
        c.x += of_a * lanes[8 * t + k / 4][4 + k % 4], c.y += of_a * lanes[8 * t + 4 + k / 4][4 + k % 4];
    }
}

static unsigned pick_bytes(unsigned low, unsigned high, unsigned selectors) {
    if (selectors & 0x8888) abort();
    unsigned out = 0;
    for (int at = 0; at < 4; at++) out |= ((low | (uint64_t)high << 32) >> 8 * (selectors >> 4 * at & 7) & 255) << 8 * at;
    return out;
}

template <class T>
static T __ldg(const T* from) { return *from; }
static unsigned atomicAdd(unsigned* to, unsigned more) { return (*to += more) - more; }
static float f16_to_f32(unsigned short bits) { return bits_as<_Float16>(bits); }
static float __uint_as_float(unsigned bits) { return bits_as<float>(bits); }
static float __int_as_float(int bits) { return bits_as<float>(bits); }
static unsigned __float_as_uint(float value) { return bits_as<unsigned>(value); }
static int __float_as_int(float value) { return bits_as<int>(value); }
