// The twins of compute/cpu/drafter.rs. Only drafters use them, so their bits may differ from the CPU's.

KERNEL(256) swiglu(float* gates, const float* ups, u64 count) {
    u64 at = thread_in_grid();
    if (at < count) gates[at] *= sigmoid(gates[at]) * ups[at];
}

// A warp to each head of each row. It keeps a running softmax, and its sums in `out`.
KERNEL(32) attend_grouped(const Past* pasts, const Segment* segments, const float* queries, float* out, int groups, int dim) {
    int heads = gridDim.x, key = blockIdx.x / (heads / groups) * dim;
    Past past = pasts[blockIdx.y];
    u64 start = ((u64)blockIdx.y * heads + blockIdx.x) * dim;
    queries += start, out += start;
    for (int at = lane(); at < dim; at += 32) out[at] = 0.0f;
    float top = -infinity(), total = 0.0f;
    for (unsigned position = 0; position < past.positions; position++) {
        const float* keys = past.entries.entry(segments, position, 2 * groups * dim) + key;
        float product = 0.0f;
        for (int at = lane(); at < dim; at += 32) product = fmaf(queries[at], keys[at], product);
        float score = fold(product) / sqrtf((float)dim), higher = score > top ? score : top;
        float kept = exponential(top - higher), weight = exponential(score - higher);
        for (int at = lane(); at < dim; at += 32) out[at] = fmaf(weight, keys[groups * dim + at], kept * out[at]);
        total = fmaf(kept, total, weight), top = higher;
    }
    for (int at = lane(); at < dim; at += 32) out[at] /= total;
}

struct Likely {
    unsigned id;
    float probability;
};

// A thread block to a row. The lower id wins a tie.
KERNEL(256) likeliest(const float* logits, Likely* out, int width) {
    __shared__ u64 keys[8];
    __shared__ float sums[8];
    logits += (u64)blockIdx.x * width;
    u64 last = ~0ull;
    unsigned ids[2];
    for (int rank = 0; rank < 2; rank++) {
        u64 best = 0;
#pragma unroll 4
        for (int id = threadIdx.x; id < width; id += 256) {
            u64 key = (u64)ranking_key(logits[id]) << 32 | ~(unsigned)id;
            if (key < last && key > best) best = key;
        }
        for (int half = 16; half > 0; half /= 2) best = max(best, __shfl_xor_sync(ALL_LANES, best, half));
        if (lane() == 0) keys[warp()] = best;
        __syncthreads();
        for (int other = 0; other < 8; other++) best = max(best, keys[other]);
        __syncthreads();
        last = best;
        ids[rank] = best ? ~(unsigned)best : 0;
    }
    float top = logits[ids[0]], sum = 0.0f;
#pragma unroll 4
    for (int id = threadIdx.x; id < width; id += 256) sum += fmaf(0.0f, logits[id], exponential(logits[id] - top));
    sum = fold(sum);
    if (lane() == 0) sums[warp()] = sum;
    __syncthreads();
    if (threadIdx.x > 0) return;
    for (int other = 1; other < 8; other++) sum += sums[other];
    for (int rank = 0; rank < 2; rank++) out[2 * blockIdx.x + rank] = {ids[rank], exponential(logits[ids[rank]] - top) / sum};
}
