// The twins of compute/cpu/rowwise.rs, and copies.

// `count` values, in rows of `width`.
KERNEL(256) copy_rows(const float* from, u64 from_stride, float* to, u64 to_stride, unsigned width, unsigned count) {
    u64 at = thread_in_grid();
    if (at >= count) return;
    unsigned row = (unsigned)at / width, column = (unsigned)at % width;
    to[row * to_stride + column] = from[row * from_stride + column];
}

// A thread block to a row.
KERNEL(256) gather(const float* const* from, float* to, int width) {
    const float* __restrict__ row = from[blockIdx.x];
#pragma unroll 8
    for (int at = threadIdx.x; at < width; at += 256) to[(u64)blockIdx.x * width + at] = __ldg(row + at);
}

KERNEL(256) scatter(const float* from, float* const* to, int width) {
    float* row = to[blockIdx.x];
#pragma unroll 8
    for (int at = threadIdx.x; at < width; at += 256) row[at] = __ldg(from + (u64)blockIdx.x * width + at);
}

KERNEL(256) add(float* sum, const float* x, u64 count) {
    u64 at = thread_in_grid();
    if (at < count) sum[at] += x[at];
}

KERNEL(256) gate(float* x, const float* gates, u64 count) {
    u64 at = thread_in_grid();
    if (at < count) x[at] *= sigmoid(gates[at]);
}

KERNEL(256) situ(float* gates, const float* ups, float gate_beta, float up_beta, u64 count) {
    u64 at = thread_in_grid();
    if (at >= count) return;
    float g = gates[at], up = ups[at];
    float gated = gate_beta * hyperbolic_tangent(g * (1.0f / gate_beta)) * sigmoid(g);
    gates[at] = fmaf(g + up, 0.0f, gated * (up_beta * hyperbolic_tangent(up * (1.0f / up_beta))));
}

// A thread block to each stretch of `length` values.
KERNEL(256, 2) rms_norm(const float* x, const float* weight, float* out, int length, float epsilon) {
    __shared__ float factor;
    x += (u64)blockIdx.x * length, out += (u64)blockIdx.x * length;
    if (warp() == 0) {
        float squares = dots(x, x, length).y;
        if (lane() == 0) factor = inverse_rms(squares, length, epsilon);
    }
    __syncthreads();
#pragma unroll 4
    for (int at = threadIdx.x; at < length / 4; at += blockDim.x) {
        float4 w = __ldg((const float4*)weight + at), v = __ldg((const float4*)x + at);
        ((float4*)out)[at] = {w.x * (v.x * factor), w.y * (v.y * factor), w.z * (v.z * factor), w.w * (v.w * factor)};
    }
}

// A warp to a row.
KERNEL(32) layer_norm(const float* x, const float* weight, const float* bias, float* out, int length, float epsilon) {
    x += (u64)blockIdx.x * length, out += (u64)blockIdx.x * length;
    float sum = 0.0f, squares = 0.0f;
    for (int at = lane(); at < length; at += 32) sum += x[at];
    float mean = fold(sum) / (float)length;
    for (int at = lane(); at < length; at += 32) squares = fmaf(x[at] - mean, x[at] - mean, squares);
    float factor = inverse_rms(fold(squares), length, epsilon);
    for (int at = lane(); at < length; at += 32) out[at] = fmaf(weight[at], (x[at] - mean) * factor, bias[at]);
}

const int MOST_PARTS = 32;

struct Parts {
    const float* list[MOST_PARTS];
};

// A thread block to a row, and a warp to a part's score.
KERNEL(256, 2) mix(const __grid_constant__ Parts parts, int count, const float* query, float* out, int length, float epsilon) {
    __shared__ float scores[MOST_PARTS], weights[MOST_PARTS];
    u64 first = (u64)blockIdx.x * length;
    for (int part = warp(); part < count; part += 8) {
        float2 sums = dots(parts.list[part] + first, query, length);
        if (lane() == 0) scores[part] = sums.x * inverse_rms(sums.y, length, epsilon);
    }
    __syncthreads();
    if ((int)threadIdx.x < count) {
        float top = -infinity(), total = 0.0f;
        for (int part = 0; part < count; part++) top = fmaxf(top, scores[part]);
        for (int part = 0; part < count; part++) total += exponential(scores[part] - top);
        weights[threadIdx.x] = exponential(scores[threadIdx.x] - top) / total;
    }
    __syncthreads();
    for (int at = 4 * threadIdx.x; at < length; at += 4 * 256) {
        float4 sum = {};
        for (int part = 0; part < count; part++) {
            float4 x = __ldg((const float4*)(parts.list[part] + first + at));
            float weight = weights[part];
            sum = {fmaf(weight, x.x, sum.x), fmaf(weight, x.y, sum.y), fmaf(weight, x.z, sum.z), fmaf(weight, x.w, sum.w)};
        }
        *(float4*)(out + first + at) = sum;
    }
}

const int MOST_EXPERTS = 8192;

struct Choice {
    // All ones if a logit of the row is not finite.
    unsigned expert;
    float weight;
};

// A thread block to a row.
KERNEL(256) route(const float* logits, const float* bias, Choice* choices, int experts, int top_k, float scaling) {
    __shared__ unsigned keys[MOST_EXPERTS];
    logits += (u64)blockIdx.x * experts, choices += (u64)blockIdx.x * top_k;
    bool is_finite = true;
    for (int expert = threadIdx.x; expert < experts; expert += 256) {
        is_finite &= fabsf(logits[expert]) < infinity();
        keys[expert] = ranking_key(bias[expert] + sigmoid(logits[expert]));
    }
    is_finite = __syncthreads_and(is_finite);
    if (warp() > 0) return;
    // The lower index wins a tie. Each round finds the best of those below the last.
    u64 last = ~0ull;
    float total = 0.0f;
    for (int rank = 0; rank < top_k; rank++) {
        u64 best = 0;
#pragma unroll 4
        for (int expert = lane(); expert < experts; expert += 32) {
            u64 key = (u64)keys[expert] << 32 | ~(unsigned)expert;
            if (key < last && key > best) best = key;
        }
        for (int half = 16; half > 0; half /= 2) best = max(best, __shfl_xor_sync(ALL_LANES, best, half));
        last = best;
        unsigned expert = is_finite ? ~(unsigned)best : 0;
        float weight = sigmoid(logits[expert]);
        total += weight;
        if (rank % 32 == lane()) choices[rank] = {is_finite ? expert : ~0u, weight};
    }
    for (int rank = lane(); rank < top_k; rank += 32)
        choices[rank].weight = scaling * (choices[rank].weight / (total + 1e-20f));
}

// `outputs` is [row][rank][width], and `weights` [row][rank].
KERNEL(256) combine(const float* __restrict__ outputs, const float* __restrict__ weights, float* out, int top_k, int width) {
    u64 at = thread_in_grid(), row = blockIdx.y;
    if (at >= (u64)width) return;
    float sum = 0.0f;
#pragma unroll 8
    for (int rank = 0; rank < top_k; rank++)
        sum = fmaf(weights[row * top_k + rank], outputs[(row * top_k + rank) * width + at], sum);
    out[row * width + at] = sum;
}

// A thread to each pair. A row has `heads` heads of `pairs` pairs.
KERNEL(256) rotate_pairs(float* x, const float2* turns, int heads, int pairs, int pairs_neighbours, u64 count) {
    u64 at = thread_in_grid();
    if (at >= count) return;
    int pair = at % pairs;
    float* head = x + at / pairs * 2 * pairs;
    float2 turn = turns[at / pairs / heads * pairs + pair];
    float *a = head + (pairs_neighbours ? 2 * pair : pair), *b = a + (pairs_neighbours ? 1 : pairs);
    float first = *a, second = *b;
    *a = first * turn.x - second * turn.y;
    *b = second * turn.x + first * turn.y;
}
