// The exact product: one fused multiply-add for each column, in order.

// A thread block takes a panel. All its threads widen a stretch of blocks, while the next is on its
// way; then each warp adds it to ROWS rows, an output to a lane. Each of `heads` equal parts of a row
// meets its own share of the panels.
template <class Block, int ROWS, int STRETCH>
INLINE void float_product(const Product& product, int panel, int first_row, int blocks, int heads) {
    const int PARTS = STRETCH / 2, QUADS = STRETCH * ROWS / 4;
    __shared__ float4 widened[STRETCH * 32][8], inputs[8 * ROWS][STRETCH * 8];
    if (panel * 32 >= product.outputs || first_row >= product.rows) return;
    const Block* weights = (const Block*)product.weights + (u64)panel * blocks;
    int head = panel * 32 / (product.outputs / heads), rows = product.rows - first_row;
    const float4* x = (const float4*)product.x + ((u64)first_row * heads + head) * blocks * 8;
    typename Block::Part parts[PARTS] = {};
    float4 quads[QUADS] = {};
    auto load = [&](int first) {
#pragma unroll
        for (int at = 0; at < PARTS; at++) {
            int block = first + 2 * at + threadIdx.x / 128;
            if (block < blocks) parts[at] = weights[block].load_part(threadIdx.x % 128);
        }
#pragma unroll
        for (int at = 0; at < QUADS; at++) {
            int index = 256 * at + threadIdx.x, row = index / (8 * STRETCH);
            int quad = 8 * first + index % (8 * STRETCH);
            if (row < rows && quad < 8 * blocks) quads[at] = __ldg(x + (u64)row * heads * blocks * 8 + quad);
        }
    };
    float sums[ROWS] = {};
    float(*columns)[32] = (float(*)[32])widened;
    load(0);
    for (int first = 0; first < blocks; first += STRETCH) {
#pragma unroll
        for (int at = 0; at < PARTS; at++)
            Block::widen(parts[at], threadIdx.x % 128, columns + 32 * (2 * at + threadIdx.x / 128));
#pragma unroll
        for (int at = 0; at < QUADS; at++) ((float4*)inputs)[256 * at + threadIdx.x] = quads[at];
        load(first + STRETCH);
        __syncthreads();
        int count = warp() * ROWS < rows ? min(STRETCH, blocks - first) : 0;
        for (int block = 0; block < count; block++) {
#pragma unroll
            for (int step = 0; step < 8; step++) {
                int quad = 8 * block + step;
                float a = columns[4 * quad][lane()], b = columns[4 * quad + 1][lane()];
                float c = columns[4 * quad + 2][lane()], d = columns[4 * quad + 3][lane()];
#pragma unroll
                for (int row = 0; row < ROWS; row++) {
                    float4 in = inputs[warp() * ROWS + row][quad];
                    sums[row] = fmaf(d, in.w, fmaf(c, in.z, fmaf(b, in.y, fmaf(a, in.x, sums[row]))));
                }
            }
        }
        __syncthreads();
    }
    int output = panel * 32 + lane();
#pragma unroll
    for (int at = 0; at < ROWS; at++) {
        int row = first_row + warp() * ROWS + at;
        if (row < product.rows && output < product.outputs)
            product.out[(u64)row * product.outputs + output] = sums[at];
    }
}

KERNEL(256) bf16_narrow(const __grid_constant__ Products products, int blocks, int heads) {
    float_product<Bf16Block, 1, 8>(products.list[blockIdx.z], blockIdx.x, 0, blocks, heads);
}

KERNEL(256) mxfp4_exact_narrow(const __grid_constant__ Products products, int blocks, int heads) {
    float_product<Mxfp4Block, 1, 8>(products.list[blockIdx.z], blockIdx.x, 0, blocks, heads);
}

KERNEL(256) bf16_wide(const __grid_constant__ Products products, int blocks, int heads) {
    float_product<Bf16Block, 8, 2>(products.list[blockIdx.z], blockIdx.y, 64 * blockIdx.x, blocks, heads);
}

KERNEL(256) mxfp4_exact_wide(const __grid_constant__ Products products, int blocks, int heads) {
    float_product<Mxfp4Block, 8, 2>(products.list[blockIdx.z], blockIdx.y, 64 * blockIdx.x, blocks, heads);
}

// For many rows: a thread block takes 64 of them and four panels. A thread holds eight rows of four outputs, so that
// it has three multiply-adds for each value that it reads.
KERNEL(256, 2) bf16_tiled(const __grid_constant__ Products products, int blocks, int heads) {
    // A row has a spare quad, which keeps neighbouring rows in different banks.
    __shared__ float4 widened[4][32][8], inputs[64][9];
    const Product& product = products.list[blockIdx.z];
    int first_row = 64 * blockIdx.x, first_panel = 4 * blockIdx.y, panels = (product.outputs + 31) / 32;
    if (first_panel >= panels || first_row >= product.rows) return;
    int head = first_panel * 32 / (product.outputs / heads);

    // Past the matrix's edges, a thread reads the last panel or row again.
    const Bf16Block* weights[2];
    const float4* x[2];
#pragma unroll
    for (int at = 0; at < 2; at++) {
        int panel = min(first_panel + 2 * at + (int)threadIdx.x / 128, panels - 1);
        int row = min(first_row + 32 * at + (int)threadIdx.x / 8, product.rows - 1);
        weights[at] = (const Bf16Block*)product.weights + (u64)panel * blocks;
        x[at] = (const float4*)product.x + ((u64)row * heads + head) * blocks * 8 + threadIdx.x % 8;
    }
    Bf16Block::Part parts[2];
    float4 quads[2];
    auto load = [&](int block) {
#pragma unroll
        for (int at = 0; at < 2; at++) parts[at] = weights[at][block].load_part(threadIdx.x % 128), quads[at] = __ldg(x[at] + 8 * block);
    };

    int panel = warp() % 4, own_row = warp() / 4 * 32 + lane() / 8, own_quad = lane() % 8;
    float4 sums[8] = {};
    load(0);
    for (int block = 0; block < blocks; block++) {
#pragma unroll
        for (int at = 0; at < 2; at++) {
            Bf16Block::widen(parts[at], threadIdx.x % 128, (float(*)[32])widened[2 * at + threadIdx.x / 128]);
            inputs[32 * at + threadIdx.x / 8][threadIdx.x % 8] = quads[at];
        }
        load(min(block + 1, blocks - 1));
        __syncthreads();
#pragma unroll
        for (int quad = 0; quad < 8; quad++) {
            float4 w[4];
#pragma unroll
            for (int column = 0; column < 4; column++) w[column] = widened[panel][4 * quad + column][own_quad];
#pragma unroll
            for (int row = 0; row < 8; row++) {
                float4 in = inputs[own_row + 4 * row][quad], &sum = sums[row];
                add_times(sum, in.x, w[0]), add_times(sum, in.y, w[1]), add_times(sum, in.z, w[2]), add_times(sum, in.w, w[3]);
            }
        }
        __syncthreads();
    }

    int first_output = (first_panel + panel) * 32 + 4 * own_quad;
#pragma unroll
    for (int at = 0; at < 8; at++) {
        int row = first_row + own_row + 4 * at;
        const float results[4] = {sums[at].x, sums[at].y, sums[at].z, sums[at].w};
#pragma unroll
        for (int part = 0; part < 4; part++)
            if (row < product.rows && first_output + part < product.outputs)
                product.out[(u64)row * product.outputs + first_output + part] = results[part];
    }
}
