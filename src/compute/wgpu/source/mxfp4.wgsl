// An expert's matrix as released: row after row, four words of codes and a byte of scale for each block.

// Twice the E2M1 value of each byte's low nibble. With its two low bits as n, a code's size is n, or else
// 4, 6, 8 or 12.
fn twice_e2m1(codes: vec4<u32>) -> vec4<u32> {
    let lowest = vec4(0x01010101u);
    let n = codes & (3u * lowest);
    let is_large = 255u * ((codes >> vec4(2u)) & lowest);
    let is_three = n & (n >> vec4(1u)) & lowest;
    let size = n + (is_large & (4u * lowest + n + 2u * is_three));
    // From 128, a subtraction borrows nothing from the next byte.
    let negated = (128u * lowest - size) ^ (128u * lowest);
    let is_negative = 255u * ((codes >> vec4(3u)) & lowest);
    return (size & ~is_negative) | (negated & is_negative);
}

fn load(tile: Tile, output: u32, block: u32) -> Block {
    let index = output * tile.blocks + block;
    var codes: vec4<u32>;
    #each word 4u
    codes[word] = weight_words[tile.weights + 4u * index + word];
    #end
    let even = twice_e2m1(codes);
    let odd = twice_e2m1(codes >> vec4(4u));
    let at = tile.scales + index;
    let exponent = extractBits(scale_words[at / 4u], 8u * (at % 4u), 8u);
    // Half of 2^(exponent - 127). The host lets a smaller one pass only on a block of zeros.
    let scale = bitcast<f32>((max(exponent, 2u) - 1u) << 23u);
    return Block(vec4(even.x, odd.x, even.y, odd.y), vec4(even.z, odd.z, even.w, odd.w), scale);
}
