// Brings weights and activations into the forms of formats.cuh.

// In place, from the host's [group][row]. A warp to a block.
KERNEL(256) turn_int8(Int8Block* blocks, u64 count) {
    u64 index = thread_in_grid() / 32;
    if (index >= count) return;
    const uint4* groups = (const uint4*)(blocks + index) + lane() % 4 * 16 + lane() / 4;
    uint4 even = groups[0], odd = groups[8];
    __syncwarp();
    blocks[index].upper[lane()] = {even.x, even.y, odd.x, odd.y};
    blocks[index].lower[lane()] = {even.z, even.w, odd.z, odd.w};
}

const int MOST_RUNS = 20;

// The offsets of gate, up and down in a staging buffer. Their codes lie in runs of whole panels.
struct StagedExpert {
    struct {
        unsigned panels_per_run, scales, runs[MOST_RUNS];
    } matrices[3];
};

INLINE unsigned even_nibbles(unsigned word) {
    word &= 0x0f0f0f0fu;
    word = (word | word >> 4) & 0x00ff00ffu;
    return (word | word >> 8) & 0xffffu;
}

// From the released layout. A warp to a block.
KERNEL(256) turn_expert(const unsigned char* staged, const __grid_constant__ StagedExpert expert, Mxfp4Block* out,
                        int latent, int inner) {
    unsigned index = thread_in_grid() / 32, each = (latent / 32) * (inner / 32);
    if (index >= 3 * each) return;
    unsigned blocks = (index / each == 2 ? inner : latent) / 32, panel = index % each / blocks, block = index % blocks;
    const auto& matrix = expert.matrices[index / each];
    const unsigned* codes = (const unsigned*)(staged + matrix.runs[panel / matrix.panels_per_run]);
    unsigned first = panel % matrix.panels_per_run * 32 * blocks + block;
    unsigned words[4];
#pragma unroll
    for (int row = 0; row < 4; row++) {
        unsigned word = codes[4 * (first + (lane() / 4 * 4 + row) * blocks) + lane() % 4];
        words[row] = even_nibbles(word) | even_nibbles(word >> 4) << 16;
    }
    out[index].codes[lane()] = {words[0], words[1], words[2], words[3]};
    ((unsigned char*)out[index].scales)[lane()] = staged[matrix.scales + (panel * 32 + lane()) * blocks + block];
}

const int MOST_BLOCKS = 4096;

// Four neighbouring lanes hold a block, eight values each. Returns its largest magnitude.
INLINE float largest_of_block(const float (&values)[8]) {
    unsigned most = 0;
#pragma unroll
    for (int at = 0; at < 8; at++) most = max(most, magnitude_bits(values[at]));
    most = max(most, __shfl_xor_sync(ALL_LANES, most, 1));
    return __uint_as_float(max(most, __shfl_xor_sync(ALL_LANES, most, 2)));
}

INLINE void load_eight(float (&values)[8], const float* from, bool is_there) {
    float4 low = {}, high = {};
    if (is_there) low = ((const float4*)from)[0], high = ((const float4*)from)[1];
    values[0] = low.x, values[1] = low.y, values[2] = low.z, values[3] = low.w;
    values[4] = high.x, values[5] = high.y, values[6] = high.z, values[7] = high.w;
}

// Returns the integers, and leaves the remainders.
INLINE uint2 take_term(float (&values)[8], float scale) {
    unsigned words[2] = {};
    if (scale != 0.0f) {
#pragma unroll
        for (int at = 0; at < 8; at++) {
            // Infinity over infinity is 0 on the CPU, as the low byte of its NaN.
            float quotient = values[at] / scale;
            float rounded = (quotient == quotient ? fminf(fmaxf(quotient, -127.0f), 127.0f) : 0.0f) + ROUNDER;
            words[at % 2] |= (__float_as_uint(rounded) & 255) << at / 2 * 8;
            values[at] = fmaf(rounded - ROUNDER, -scale, values[at]);
        }
    }
    return {words[0], words[1]};
}

// A thread block to each place in the groups. `sources` has the row of each place, if that is not the
// place itself; a row past the last stands for zeros.
KERNEL(1024) quantize(const float* x, const unsigned* sources, int rows, int blocks, TermBlock* terms) {
    __shared__ float4 quads[MOST_BLOCKS / 4 + 1];
    float* thresholds = (float*)quads;
    unsigned row = sources ? sources[blockIdx.x] : blockIdx.x;
    int place = blockIdx.x % 8, t = threadIdx.x % 4, groups = gridDim.x / 8, step = blockDim.x / 4;
    bool is_there = row < (unsigned)rows;
    x += (is_there ? (u64)row * blocks * 32 : 0) + 8 * t;
    float values[8];
    for (int first = 0; first < blocks && is_there; first += step) {
        int block = first + threadIdx.x / 4;
        load_eight(values, x + 32 * block, block < blocks);
        float largest = largest_of_block(values);
        if (block < blocks && t == 0) thresholds[block] = 4.0f * largest;
    }
    if (threadIdx.x < 4) thresholds[blocks + threadIdx.x] = infinity();
    __syncthreads();
    for (int first = 0; first < blocks; first += step) {
        int block = first + threadIdx.x / 4;
        load_eight(values, x + 32 * block, is_there && block < blocks);
        float largest = largest_of_block(values), scale = largest / 127.0f, second_scale = -0.0f;
        // A block is over the lower median's threshold if it is over more than half of them.
        int below = 0;
        if (is_there) {
#pragma unroll 4
            for (int quad = t; 4 * quad < blocks; quad += 4) {
                float4 other = quads[quad];
                below += (largest > other.x) + (largest > other.y) + (largest > other.z) + (largest > other.w);
            }
        }
        below += __shfl_xor_sync(ALL_LANES, below, 1);
        below += __shfl_xor_sync(ALL_LANES, below, 2);
        bool has_second = below > (blocks - 1) / 2;
        uint2 integers = take_term(values, scale), second = {};
        float rest = largest_of_block(values);
        if (has_second) second_scale = rest / 127.0f, second = take_term(values, second_scale);
        if (block >= blocks) continue;
        TermBlock& out = terms[(u64)block * groups + blockIdx.x / 8];
        out.first[4 * place + t] = integers;
        out.second[4 * place + t] = second;
        if (t == 0) {
            out.first_scales[place] = copysignf(scale, has_second ? -1.0f : 1.0f);
            out.second_scales[place] = second_scale;
        }
    }
}
