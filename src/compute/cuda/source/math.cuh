// The twins of compute/math.rs. A warp's lanes are the 32 partial sums of the definition.

#define INLINE __device__ __forceinline__
#define KERNEL(...) extern "C" __global__ void __launch_bounds__(__VA_ARGS__)

typedef unsigned long long u64;

const unsigned ALL_LANES = 0xffffffffu;
const float ROUNDER = 12582912.0f;
const int ROUNDER_BITS = 0x4b400000;

INLINE int lane() { return threadIdx.x % 32; }
INLINE int warp() { return threadIdx.x / 32; }
INLINE u64 thread_in_grid() { return (u64)blockIdx.x * blockDim.x + threadIdx.x; }
INLINE float infinity() { return __uint_as_float(0x7f800000u); }
INLINE unsigned magnitude_bits(float x) { return __float_as_uint(x) & 0x7fffffffu; }

// NaN stays NaN.
INLINE float clamp(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

INLINE float2 split_exp(float x) {
    float rounded = fmaf(x, 1.44269504088896340736f, ROUNDER);
    float n = rounded - ROUNDER;
    float r = fmaf(n, 2.1219444e-4f, fmaf(n, -355.0f / 512.0f, x));
    float series = fmaf(1.0f / 5040.0f, r, 1.0f / 720.0f);
    series = fmaf(series, r, 1.0f / 120.0f);
    series = fmaf(series, r, 1.0f / 24.0f);
    series = fmaf(series, r, 1.0f / 6.0f);
    series = fmaf(series, r, 0.5f);
    return {__uint_as_float((__float_as_uint(rounded) + 127) << 23), fmaf(r * r, series, r)};
}

INLINE float exponential(float x) {
    float2 split = split_exp(clamp(x, -87.0f, 88.0f));
    float value = fmaf(split.x, split.y, split.x);
    return x < -87.0f ? 0.0f : x > 88.0f ? infinity() : value;
}

INLINE float hyperbolic_tangent(float x) {
    float2 split = split_exp(clamp(2.0f * fabsf(x), 0.0f, 20.0f));
    float grown = fmaf(split.x, split.y, split.x - 1.0f);
    return copysignf(grown / (grown + 2.0f), x);
}

INLINE float sigmoid(float x) { return 1.0f / (1.0f + exponential(-x)); }

// Every lane gets the result, since an addition does not mind the order of its two operands.
INLINE float fold(float sum) {
#pragma unroll
    for (int half = 16; half > 0; half /= 2) sum += __shfl_xor_sync(ALL_LANES, sum, half);
    return sum;
}

// By a whole warp, for a multiple of 32 values: a times b, and a times itself.
INLINE float2 dots(const float* a, const float* b, int length) {
    // The additions must wait for each other, but the loads need not.
    const int AHEAD = 28;
    float2 sums = {};
    auto add = [&](float of_a, float of_b) { sums = {fmaf(of_a, of_b, sums.x), fmaf(of_a, of_a, sums.y)}; };
    int first = 0;
#pragma unroll 1
    for (; first + 32 * AHEAD <= length; first += 32 * AHEAD) {
        float2 loaded[AHEAD];
#pragma unroll
        for (int at = 0; at < AHEAD; at++) loaded[at] = {a[first + 32 * at + lane()], b[first + 32 * at + lane()]};
        __syncwarp();
#pragma unroll
        for (int at = 0; at < AHEAD; at++) add(loaded[at].x, loaded[at].y);
    }
#pragma unroll 4
    for (; first < length; first += 32) add(a[first + lane()], b[first + lane()]);
    return {fold(sums.x), fold(sums.y)};
}

INLINE float inverse_rms(float squares, int length, float epsilon) {
    return 1.0f / sqrtf(squares / (float)length + epsilon);
}

// Orders scores as `highest` does: a higher score has a higher key, and the two zeros tie.
INLINE unsigned ranking_key(float score) {
    unsigned bits = __float_as_uint(score + 0.0f);
    return bits >> 31 ? ~bits : bits | 0x80000000u;
}

INLINE void add_times(float4& sum, float weight, float4 value) {
    sum = {fmaf(weight, value.x, sum.x), fmaf(weight, value.y, sum.y), fmaf(weight, value.z, sum.z), fmaf(weight, value.w, sum.w)};
}
