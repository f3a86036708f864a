// A kernel's one instruction with no loads, against which its speed is judged. A thread does 32 times 256 of them
// for each of its tile's blocks, in 16 independent chains. With fewer, the round trip would lower the ceiling.

@compute @workgroup_size(THREADS)
fn product(@builtin(workgroup_id) workgroup: vec3<u32>, @builtin(local_invocation_index) thread: u32) {
    let tile = tiles[workgroup.x];
    let share = fetch(tile, thread, 0u);
    let factor = share.weights.scale;
    var integers: array<i32, 16>;
    var floats: array<f32, 16>;
    #each chain 16u
    integers[chain] = i32(thread + chain);
    floats[chain] = f32(thread + chain);
    #end
    for (var block = 0u; block < 32u * tile.blocks; block++) {
        #each turn 16u
        #each chain 16u
        if IS_PACKED {
            integers[chain] += dot4I8Packed(bitcast<u32>(integers[(chain + 8u) % 16u]), share.integers.x);
        } else {
            floats[chain] = fma(floats[chain], factor, factor);
        }
        #end
        #end
    }
    var sum = 0.0;
    #each chain 16u
    sum += f32(integers[chain]) + floats[chain];
    #end
    store(tile, thread / 32u, thread % 32u, vec4(sum));
    stamp(tile, thread);
}
