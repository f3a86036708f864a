// The kernel for GPUs that multiply floats faster than integers, such as Apple's. A block's sum stays below 2^24,
// so it is exact in any order.

// `[pair of groups][output]` and `[row][term][pair of groups]`, as eight f16, which hold these integers exactly
var<workgroup> staged_weights: array<vec4<u32>, 4u * THREADS>;
var<workgroup> staged_terms: array<vec4<u32>, 8u * ROWS>;

// Each weight plus 1152, which takes no conversion. A term's correction takes that back. The bytes of a word come
// in the order 0, 2, 1, 3.
fn raised_halves(words: vec2<u32>) -> vec4<u32> {
    return ((words.xxyy >> vec4(0u, 8u, 0u, 8u)) & vec4(0x00ff00ffu)) ^ vec4(0x64806480u);
}

fn as_halves(words: vec2<u32>) -> vec4<u32> {
    let a = vec4<f32>(unpack4xI8(words.x));
    let b = vec4<f32>(unpack4xI8(words.y));
    return vec4(pack2x16float(a.xz), pack2x16float(a.yw), pack2x16float(b.xz), pack2x16float(b.yw));
}

// The eight columns of a pair of groups, each for the thread's four outputs.
fn columns_of(pair: u32, lane: u32) -> array<vec4<f32>, 8> {
    var columns: array<vec4<f32>, 8>;
    #each part 4u
    let halves = staged_weights[THREADS * pair + lane + 32u * part];
    #each word 4u
    let two = unpack2x16float(halves[word]);
    columns[2u * word][part] = two.x;
    columns[2u * word + 1u][part] = two.y;
    #end
    #end
    return columns;
}

fn add_pair(before: vec4<f32>, columns: array<vec4<f32>, 8>, term: u32, pair: u32) -> vec4<f32> {
    var dots = before;
    let halves = staged_terms[4u * term + pair];
    #each group 2u
    let x = vec4(unpack2x16float(halves[2u * group]), unpack2x16float(halves[2u * group + 1u]));
    #each column 4u
    dots = fma(columns[4u * group + column], vec4(x[column]), dots);
    #end
    #end
    return dots;
}

fn second_dots(row: u32, lane: u32) -> vec4<f32> {
    var dots = vec4(term_scales[row].w);
    for (var pair = 0u; pair < 4u; pair++) {
        dots = add_pair(dots, columns_of(pair, lane), 2u * row + 1u, pair);
    }
    return dots;
}

@compute @workgroup_size(THREADS)
fn product(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let tile = tiles[workgroup.x];
    let lane = thread % 32u;
    let first_row = thread / 32u * ROWS_EACH;
    var sums: array<vec4<f32>, ROWS_EACH>;
    var share = fetch(tile, thread, 0u);
    for (var block = 0u; block < tile.blocks; block++) {
        workgroupBarrier();
        staged_weights[thread] = raised_halves(share.weights.low.xy);
        staged_weights[THREADS + thread] = raised_halves(share.weights.low.zw);
        staged_weights[2u * THREADS + thread] = raised_halves(share.weights.high.xy);
        staged_weights[3u * THREADS + thread] = raised_halves(share.weights.high.zw);
        if thread < 4u * ROWS {
            staged_terms[2u * thread] = as_halves(share.integers.xy);
            staged_terms[2u * thread + 1u] = as_halves(share.integers.zw);
        }
        stage_scales(thread, share);
        workgroupBarrier();
        share = fetch(tile, thread, min(block + 1u, tile.blocks - 1u));
        if first_row >= tile.rows {
            continue;
        }
        var dots: array<vec4<f32>, ROWS_EACH>;
        #each row ROWS_EACH
        dots[row] = vec4(term_scales[first_row + row].z);
        #end
        #each pair 4u
        let columns = columns_of(pair, lane);
        #each row ROWS_EACH
        dots[row] = add_pair(dots[row], columns, 2u * (first_row + row), pair);
        #end
        #end
        let scales = scales_of(lane);
        var seconds = 0.0;
        #each row ROWS_EACH
        let both = term_scales[first_row + row];
        sums[row] = add_term(sums[row], dots[row], scales, both.x);
        seconds = max(seconds, both.y);
        #end
        if seconds > 0.0 {
            #each row ROWS_EACH
            let scale = term_scales[first_row + row].y;
            if scale > 0.0 {
                sums[row] = add_term(sums[row], second_dots(first_row + row, lane), scales, scale);
            }
            #end
        }
    }
    #each row ROWS_EACH
    store(tile, first_row + row, lane, sums[row]);
    #end
    stamp(tile, thread);
}
