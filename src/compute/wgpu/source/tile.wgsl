// What every product shares. A shader is its constants, this file, one format and one kernel, end to end.
//
// A workgroup takes a tile of 128 outputs and 4 * ROWS_EACH rows. A thread takes four outputs, 32 apart, and
// ROWS_EACH neighbouring rows. `#each` repeats its lines with a constant, so that arrays stay in registers.

const THREADS = 128u;
const ROWS = 4u * ROWS_EACH;
// The vectors of a `TermPair`: the first term's integers, the second's, and both scales and corrections.
const PAIR = 5u;

// As in tiles.rs.
struct Tile {
    weights: u32,
    scales: u32,
    first_row: u32,
    rows: u32,
    out: u32,
    outputs: u32,
    stride: u32,
    blocks: u32,
    stamp_at: u32,
    @size(28) stamp: f32,
}

// One output's weights in one block: 32 integers of 8 bits, in the order of `column_at`.
struct Block {
    low: vec4<u32>,
    high: vec4<u32>,
    scale: f32,
}

// A thread's share of what its workgroup needs for one block.
struct Share {
    weights: Block,
    integers: vec4<u32>,
    term_scales: vec4<u32>,
}

@group(0) @binding(0) var<storage, read> tiles: array<Tile>;
@group(0) @binding(1) var<storage, read> terms: array<vec4<u32>>;
@group(0) @binding(2) var<storage, read> weight_words: array<u32>;
@group(0) @binding(3) var<storage, read> scale_words: array<u32>;
@group(0) @binding(4) var<storage, read_write> results: array<f32>;

var<workgroup> weight_scales: array<f32, THREADS>;
// Both scales, and then both corrections. A second scale of zero means that the row has no second term in this block.
var<workgroup> term_scales: array<vec4<f32>, ROWS>;

// Each thread fetches one output's weights, and a quarter of one row's integers.
fn fetch(tile: Tile, thread: u32, block: u32) -> Share {
    let pair = PAIR * ((tile.first_row + min(thread / 4u, tile.rows - 1u)) * tile.blocks + block);
    let weights = load(tile, min(thread, tile.outputs - 1u), block);
    return Share(weights, terms[pair + thread % 4u], terms[pair + 4u]);
}

fn stage_scales(thread: u32, share: Share) {
    weight_scales[thread] = share.weights.scale;
    if thread % 4u == 0u && thread < 4u * ROWS {
        term_scales[thread / 4u] = bitcast<vec4<f32>>(share.term_scales);
    }
}

fn scales_of(lane: u32) -> vec4<f32> {
    return vec4(weight_scales[lane], weight_scales[lane + 32u], weight_scales[lane + 64u], weight_scales[lane + 96u]);
}

// The product's only two roundings. WGSL does not promise that `fma` is fused, so a trial checks it.
fn add_term(sums: vec4<f32>, dots: vec4<f32>, scales: vec4<f32>, term_scale: f32) -> vec4<f32> {
    return fma(dots, scales * vec4(term_scale), sums);
}

fn store(tile: Tile, row: u32, lane: u32, sums: vec4<f32>) {
    #each part 4u
    if row < tile.rows && lane + 32u * part < tile.outputs {
        results[tile.out + row * tile.stride + lane + 32u * part] = sums[part];
    }
    #end
}

// A failed submission can look like a finished one, so the host takes no tile without its stamp.
fn stamp(tile: Tile, thread: u32) {
    storageBarrier();
    if thread == 0u {
        results[tile.stamp_at] = tile.stamp;
    }
}
