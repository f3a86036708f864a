// The trunk's `Int8Block`: a word for each of 32 rows in each of 8 groups, and then the rows' scales in f16.

const BLOCK_WORDS = 272u;

fn load(tile: Tile, output: u32, block: u32) -> Block {
    let start = tile.weights + (output / 32u * tile.blocks + block) * BLOCK_WORDS;
    let row = output % 32u;
    var found: Block;
    #each group 4u
    found.low[group] = weight_words[start + 32u * group + row];
    found.high[group] = weight_words[start + 32u * (group + 4u) + row];
    #end
    // The GPU's own conversion may flush a subnormal scale, which small weights have.
    let bits = extractBits(weight_words[start + 256u + row / 2u], 16u * (row % 2u), 16u);
    let normal = bitcast<f32>((bits << 13u) + (112u << 23u));
    found.scale = select(normal, f32(bits) * 0x1p-24f, bits < 0x400u);
    return found;
}
