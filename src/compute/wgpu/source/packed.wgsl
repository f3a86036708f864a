// The kernel for GPUs with a dot product of four packed integers.

// `[half][output]` and `[row][term][half]`
var<workgroup> staged_weights: array<vec4<u32>, 2u * THREADS>;
var<workgroup> staged_terms: array<vec4<u32>, 4u * ROWS>;

fn dot16(a: vec4<u32>, b: vec4<u32>, before: i32) -> i32 {
    return dot4I8Packed(a.w, b.w) + (dot4I8Packed(a.z, b.z) + (dot4I8Packed(a.y, b.y) + (dot4I8Packed(a.x, b.x) + before)));
}

fn dots_with(weights: array<vec4<u32>, 8>, term: u32) -> vec4<f32> {
    let low = staged_terms[2u * term];
    let high = staged_terms[2u * term + 1u];
    var dots: vec4<i32>;
    #each part 4u
    dots[part] = dot16(weights[part + 4u], high, dot16(weights[part], low, 0));
    #end
    return vec4<f32>(dots);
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
        staged_weights[thread] = share.weights.low;
        staged_weights[THREADS + thread] = share.weights.high;
        if thread < 4u * ROWS {
            staged_terms[thread] = share.integers;
        }
        stage_scales(thread, share);
        workgroupBarrier();
        share = fetch(tile, thread, min(block + 1u, tile.blocks - 1u));
        if first_row >= tile.rows {
            continue;
        }
        var weights: array<vec4<u32>, 8>;
        #each part 8u
        weights[part] = staged_weights[lane + 32u * part];
        #end
        let scales = scales_of(lane);
        var seconds = 0.0;
        #each row ROWS_EACH
        let both = term_scales[first_row + row];
        sums[row] = add_term(sums[row], dots_with(weights, 2u * (first_row + row)), scales, both.x);
        seconds = max(seconds, both.y);
        #end
        if seconds > 0.0 {
            #each row ROWS_EACH
            let scale = term_scales[first_row + row].y;
            if scale > 0.0 {
                sums[row] = add_term(sums[row], dots_with(weights, 2u * (first_row + row) + 1u), scales, scale);
            }
            #end
        }
    }
    #each row ROWS_EACH
    store(tile, first_row + row, lane, sums[row]);
    #end
    stamp(tile, thread);
}
