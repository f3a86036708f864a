//! The benchmarks' own calls to the first NVIDIA card.

use std::ffi::CString;
use std::ptr::null_mut;
use std::time::Instant;

use cudarc::driver::sys as cu;

pub fn check(outcome: cu::CUresult) {
    assert_eq!(outcome, cu::CUresult::CUDA_SUCCESS, "this benchmark needs a working card");
}

/// Makes the card this thread's, and returns a new queue on it.
pub fn new_stream() -> cu::CUstream {
    let mut context = null_mut();
    let mut stream = null_mut();
    let apart = cu::CUstream_flags::CU_STREAM_NON_BLOCKING as u32;
    // SAFETY: each call writes one handle.
    unsafe {
        check(cu::cuInit(0));
        check(cu::cuDevicePrimaryCtxRetain(&mut context, 0));
        check(cu::cuCtxSetCurrent(context));
        check(cu::cuStreamCreate(&mut stream, apart));
    }
    stream
}

const CHAINS: usize = 8;
const STEPS: usize = 256;
const LOOPS: usize = 256;

/// A kernel of nothing but multiply-adds. It would trap on a negative sum, so that none can be left out.
fn multiply_adds_in_ptx() -> CString {
    let lines = |count, line: fn(usize) -> String| String::from_iter((0..count).map(line));
    let start = lines(CHAINS, |chain| format!("add.f32 s{chain}, x, {chain}.0;\n"));
    let steps = lines(STEPS, |step| format!("fma.rn.f32 s{0}, s{0}, x, 0.5;\n", step % CHAINS));
    let total = lines(CHAINS, |chain| format!("add.f32 x, x, s{chain};\n"));
    let text = format!(
        ".version 7.0\n.target sm_75\n.address_size 64\n.visible .entry ceiling() {{\n\
         .reg .f32 x, s<{CHAINS}>;\n.reg .u32 left;\n.reg .pred p;\n\
         mov.u32 left, %tid.x;\ncvt.rn.f32.u32 x, left;\nmul.f32 x, x, 0.001;\n{start}mov.u32 left, {LOOPS};\n\
         again:\n{steps}sub.u32 left, left, 1;\nsetp.ne.u32 p, left, 0;\n@p bra again;\n\
         {total}setp.lt.f32 p, x, 0.0;\n@p trap;\nret;\n}}\n"
    );
    CString::new(text).unwrap()
}

/// Multiply-adds a second in f32.
pub fn f32_rate() -> f64 {
    const GRID: u32 = 16_384;
    const THREADS: u32 = 256;
    let stream = new_stream();
    let mut module = null_mut();
    let mut kernel = null_mut();
    // SAFETY: the calls write one handle each, and read texts that end in zero.
    unsafe {
        check(cu::cuModuleLoadData(&mut module, multiply_adds_in_ptx().as_ptr().cast()));
        check(cu::cuModuleGetFunction(&mut kernel, module, c"ceiling".as_ptr()));
    }
    let rate = |_| {
        let started = Instant::now();
        let none = null_mut();
        // SAFETY: the kernel has no parameters, and touches no memory.
        unsafe {
            check(cu::cuLaunchKernel(kernel, GRID, 1, 1, THREADS, 1, 1, 0, stream, none, none));
            check(cu::cuStreamSynchronize(stream));
        }
        f64::from(GRID * THREADS) * (LOOPS * STEPS) as f64 / started.elapsed().as_secs_f64()
    };
    (0..3).map(rate).fold(0.0, f64::max)
}
