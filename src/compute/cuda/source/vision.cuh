// The twins of compute/cpu/vision.rs.

KERNEL(256) gelu_tanh(float* x, u64 count) {
    u64 at = thread_in_grid();
    if (at >= count) return;
    float u = x[at];
    x[at] = 0.5f * u * (1.0f + hyperbolic_tangent(0.7978846f * fmaf(0.044715f, u * u * u, u)));
}

// `table` is [head][patch][channel], from the first of the rows' patches on.
KERNEL(256) store_heads(const float* rows, float* table, int width, int dim, u64 patches, u64 count) {
    u64 at = thread_in_grid();
    if (at < count) table[(at % width / dim * patches + at / width) * dim + at % dim] = rows[at];
}

struct QueryBlock {
    const float4* queries;
    float4* out;
    u64 rows;
};

INLINE float4 times(float4 a, float b) { return {a.x * b, a.y * b, a.z * b, a.w * b}; }

// `exponential` of no positive number, which needs no clamp.
INLINE float exponential_up_to_one(float x) {
    float2 split = split_exp(x);
    return x < -87.0f ? 0.0f : fmaf(split.x, split.y, split.x);
}

// A thread block takes 128 queries of one head, and 128 channels of their results. Sixteen threads share eight
// queries: each scores every sixteenth key of a span, and then sums eight channels.
KERNEL(256) attend_all(const QueryBlock* blocks, const float4* keys, const float4* values, int dim, int patches, float scale) {
    // A row has a spare quad, which keeps neighbouring rows in different banks.
    const int STAGED = 9, WEIGHTS = 17;
    // First 32 channels of the queries and of a span's keys; then the span's weights and 16 of its values.
    __shared__ float4 memory[128 * WEIGHTS + 16 * 32];
    float4 *staged_queries = memory, *staged_keys = memory + 128 * STAGED;
    float4 *weights = memory, *staged_values = memory + 128 * WEIGHTS;

    QueryBlock block = blocks[blockIdx.x];
    int quads = dim / 4, row_quads = gridDim.y * quads, rows = block.rows;
    int first_query = threadIdx.x / 16 * 8, member = threadIdx.x % 16, first_quad = 32 * blockIdx.z;
    const float4* queries = block.queries + blockIdx.y * quads;
    keys += (u64)blockIdx.y * patches * quads, values += (u64)blockIdx.y * patches * quads;
    // Adding zero times this changes no sum, not even a negative zero.
    const float4 NOTHING = {-0.0f, -0.0f, -0.0f, -0.0f};

    float tops[8], totals[8] = {};
    float4 sums[8][2] = {};
#pragma unroll
    for (int query = 0; query < 8; query++) tops[query] = -infinity();

    // The next stage is on its way while this one is used.
    float4 ahead[6];
    auto load_operands = [&](int span, int stage) {
        int quad = stage + threadIdx.x % 8;
#pragma unroll
        for (int at = 0; at < 6; at++) {
            int row = 32 * (at % 4) + threadIdx.x / 8;
            bool exists = quad < quads && (at < 4 ? row < rows : span + row < patches);
            const float4* source = at < 4 ? queries + row * row_quads : keys + (u64)(span + row) * quads;
            ahead[at] = exists ? __ldg(source + quad) : NOTHING;
        }
    };
    auto load_values = [&](int first_key) {
#pragma unroll
        for (int at = 0; at < 2; at++) {
            int key = first_key + 8 * at + warp(), quad = first_quad + lane();
            ahead[at] = key < patches && quad < quads ? __ldg(values + (u64)key * quads + quad) : NOTHING;
        }
    };

    load_operands(0, 0);
    for (int span = 0; span < patches; span += 64) {
        float scores[8][4] = {};
        for (int stage = 0; stage < quads; stage += 8) {
            __syncthreads();
#pragma unroll
            for (int at = 0; at < 6; at++) memory[(32 * at + threadIdx.x / 8) * STAGED + threadIdx.x % 8] = ahead[at];
            if (stage + 8 < quads) load_operands(span, stage + 8);
            else load_values(span);
            __syncthreads();
            if (first_query >= rows) continue;
#pragma unroll
            for (int quad = 0; quad < 8; quad++) {
                float4 k[4];
#pragma unroll
                for (int key = 0; key < 4; key++) k[key] = staged_keys[(16 * key + member) * STAGED + quad];
#pragma unroll
                for (int query = 0; query < 8; query++) {
                    float4 q = staged_queries[(first_query + query) * STAGED + quad];
#pragma unroll
                    for (int key = 0; key < 4; key++) {
                        float& score = scores[query][key];
                        score = fmaf(q.w, k[key].w, fmaf(q.z, k[key].z, fmaf(q.y, k[key].y, fmaf(q.x, k[key].x, score))));
                    }
                }
            }
        }
        __syncthreads();

#pragma unroll
        for (int query = 0; query < 8; query++) {
            if (16 * warp() >= rows) break;
            float top = tops[query];
#pragma unroll
            for (int key = 0; key < 4; key++) {
                float& score = scores[query][key];
                score = span + 16 * key + member < patches ? score * scale : -infinity();
                top = score > top ? score : top;
            }
#pragma unroll
            for (int half = 8; half > 0; half /= 2) {
                float other = __shfl_xor_sync(ALL_LANES, top, half);
                top = other > top ? other : top;
            }
            float kept = exponential_up_to_one(tops[query] - top);
            tops[query] = top;
            totals[query] *= kept;
            sums[query][0] = times(sums[query][0], kept), sums[query][1] = times(sums[query][1], kept);
#pragma unroll
            for (int key = 0; key < 4; key++) {
                float weight = exponential_up_to_one(scores[query][key] - top);
                totals[query] += weight;
                ((float*)(weights + (first_query + query) * WEIGHTS))[16 * key + member] = weight;
            }
        }

        for (int stage = 0; stage < 4; stage++) {
            if (stage > 0) __syncthreads();
#pragma unroll
            for (int at = 0; at < 2; at++) staged_values[256 * at + threadIdx.x] = ahead[at];
            if (stage < 3) load_values(span + 16 * stage + 16);
            else load_operands(span + 64, 0);
            __syncthreads();
            if (first_query >= rows) continue;
#pragma unroll
            for (int quad = 0; quad < 4; quad++) {
#pragma unroll
                for (int half = 0; half < 2; half++) {
                    float4 v[4];
#pragma unroll
                    for (int key = 0; key < 4; key++) v[key] = staged_values[(4 * quad + key) * 32 + 16 * half + member];
#pragma unroll
                    for (int query = 0; query < 8; query++) {
                        float4 w = weights[(first_query + query) * WEIGHTS + 4 * stage + quad], &sum = sums[query][half];
                        add_times(sum, w.x, v[0]), add_times(sum, w.y, v[1]), add_times(sum, w.z, v[2]), add_times(sum, w.w, v[3]);
                    }
                }
            }
        }
    }

    if (16 * warp() >= rows) return;
#pragma unroll
    for (int query = 0; query < 8; query++) {
        float total = totals[query];
#pragma unroll
        for (int half = 8; half > 0; half /= 2) total += __shfl_xor_sync(ALL_LANES, total, half);
#pragma unroll
        for (int half = 0; half < 2; half++) {
            int quad = first_quad + 16 * half + member;
            float4 sum = sums[query][half];
            if (first_query + query < rows && quad < quads)
                block.out[(first_query + query) * row_quads + blockIdx.y * quads + quad] = {sum.x / total, sum.y / total, sum.z / total, sum.w / total};
        }
    }
}
