//! AVX-512 with VNNI: Ice Lake, Cascade Lake, Zen 4 and later.

use std::arch::asm;
use std::arch::x86_64::*;

use bytemuck::{cast, cast_slice, pod_read_unaligned};

use super::{IntegerLoops, Lanes};
use crate::compute::formats::{E2M1_X2, GROUPS, Int8Block, Mxfp4, ScaleWords, Sums, Term, Terms};

#[derive(Clone, Copy, Debug)]
pub struct Avx512(());

impl Avx512 {
    pub fn detect() -> Option<Self> {
        let found = is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && is_x86_feature_detected!("avx512vnni");
        found.then_some(Self(()))
    }
}

impl IntegerLoops for Avx512 {
    fn int8(&self, panel: &[Int8Block], x: Terms, sums: &mut [Sums]) {
        let kernel = if x.rows == 1 { int8::<true> } else { int8::<false> };
        // SAFETY: `self` exists only if the CPU has the features that the kernel enables.
        unsafe { kernel(*self, panel, x, sums) }
    }

    fn mxfp4(&self, panel: Mxfp4, x: Terms, sums: &mut [Sums]) {
        let kernel = if x.rows == 1 { mxfp4::<true> } else { mxfp4::<false> };
        // SAFETY: as above.
        unsafe { kernel(*self, panel, x, sums) }
    }
}

/// A block of a panel in 18 registers, as two halves of 16 rows. The integers are raised by 128,
/// since `vpdpbusd` wants one side unsigned; a term's `correction` takes that back.
struct Weights {
    integers: [[__m512i; GROUPS]; 2],
    scales: [__m512; 2],
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
fn int8<const ONE_ROW: bool>(set: Avx512, panel: &[Int8Block], x: Terms, sums: &mut [Sums]) {
    product::<ONE_ROW>(x, sums, |block| {
        for line in Int8Block::lines_ahead(panel, block) {
            set.prefetch(line);
        }
        let Int8Block { integers, scales } = &panel[block];
        let mut weights =
            Weights { integers: bytemuck::Zeroable::zeroed(), scales: cast([0.0f32; 32]) };
        for half in 0..2 {
            for (raised, rows) in weights.integers[half].iter_mut().zip(integers) {
                let signed = pod_read_unaligned(cast_slice(&rows[16 * half..][..16]));
                *raised = _mm512_xor_si512(signed, _mm512_set1_epi8(i8::MIN));
            }
            weights.scales[half] = _mm512_cvtph_ps(cast::<_, [__m256i; 2]>(*scales)[half]);
        }
        weights
    });
}

#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
fn mxfp4<const ONE_ROW: bool>(set: Avx512, panel: Mxfp4, x: Terms, sums: &mut [Sums]) {
    assert_eq!(x.blocks(), panel.blocks());
    let codes = panel.codes();
    let mut scales = ScaleWords::new();
    let raised = _mm512_broadcast_i32x4(cast(E2M1_X2.map(|integer| integer ^ i8::MIN)));
    let look_up =
        |codes| _mm512_shuffle_epi8(raised, _mm512_and_si512(codes, _mm512_set1_epi8(15)));
    product::<ONE_ROW>(x, sums, |block| {
        for line in panel.lines_ahead(block) {
            set.prefetch(line);
        }
        scales.advance(&panel, block);
        let (words, shift) = scales.of_block(block);
        let mut weights =
            Weights { integers: bytemuck::Zeroable::zeroed(), scales: cast([0.0f32; 32]) };
        for half in 0..2 {
            let row = |row: usize| {
                // SAFETY: `codes` has 32 rows of `blocks` elements; `row` is below 16 and `block`
                // below `blocks`.
                cast(unsafe { *codes.get_unchecked((16 * half + row) * panel.blocks() + block) })
            };
            for (word, codes) in transpose(row).into_iter().enumerate() {
                weights.integers[half][2 * word] = look_up(codes);
                weights.integers[half][2 * word + 1] = look_up(_mm512_srli_epi16::<4>(codes));
            }
            weights.scales[half] = set.decode_scale(&words[16 * half..], shift);
        }
        weights
    });
}

/// Turns 16 rows of four words into four vectors with a row in each lane.
#[inline]
#[target_feature(enable = "avx512f")]
fn transpose(row: impl Fn(usize) -> __m128i) -> [__m512i; 4] {
    let every_fourth = |first: usize| {
        let rows = _mm512_inserti32x4::<1>(_mm512_castsi128_si512(row(first)), row(first + 4));
        _mm512_inserti32x4::<3>(_mm512_inserti32x4::<2>(rows, row(first + 8)), row(first + 12))
    };
    let a = every_fourth(0);
    let b = every_fourth(1);
    let c = every_fourth(2);
    let d = every_fourth(3);
    let ab_low = _mm512_unpacklo_epi32(a, b);
    let ab_high = _mm512_unpackhi_epi32(a, b);
    let cd_low = _mm512_unpacklo_epi32(c, d);
    let cd_high = _mm512_unpackhi_epi32(c, d);
    [
        _mm512_unpacklo_epi64(ab_low, cd_low),
        _mm512_unpackhi_epi64(ab_low, cd_low),
        _mm512_unpacklo_epi64(ab_high, cd_high),
        _mm512_unpackhi_epi64(ab_high, cd_high),
    ]
}

/// Holds each block of weights in registers while its terms go by: one row's into sums that stay
/// in registers too, or many rows' in tiles of four.
#[inline]
#[target_feature(enable = "avx512f,avx512bw,avx512vl,avx512vnni")]
fn product<const ONE_ROW: bool>(
    x: Terms,
    sums: &mut [Sums],
    mut load: impl FnMut(usize) -> Weights,
) {
    let last_row = sums.len().checked_sub(1).expect("at least one row");
    let mut only_row = [_mm512_setzero_ps(); 2];
    for block in 0..x.blocks() {
        let weights = load(block);
        let terms = x.of_block(block);
        if ONE_ROW {
            for term in terms {
                only_row = add_scaled(
                    only_row,
                    dots(&weights, std::array::from_ref(term))[0],
                    &weights,
                    term,
                );
            }
            continue;
        }
        let mut add = |term: &Term, dots| {
            // A bounds check would be a branch, and the compiler would break the tile up around it.
            let sums = &mut sums[(term.row as usize).min(last_row)].0;
            *sums = cast(add_scaled(cast(*sums), dots, &weights, term));
        };
        let (tiles, rest) = terms.as_chunks::<4>();
        for tile in tiles {
            for (term, dots) in tile.iter().zip(dots(&weights, tile)) {
                add(term, dots);
            }
        }
        for term in rest {
            add(term, dots(&weights, std::array::from_ref(term))[0]);
        }
    }
    if ONE_ROW {
        sums[0].0 = cast(only_row);
    }
}

#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn dots<const N: usize>(weights: &Weights, terms: &[Term; N]) -> [[__m512i; 2]; N] {
    let mut dots = [[_mm512_setzero_si512(); 2]; N];
    for (dots, term) in dots.iter_mut().zip(terms) {
        *dots = [_mm512_set1_epi32(term.correction); 2];
    }
    // A group at a time, through all terms. With intrinsics the compiler hoists every load,
    // spills them, and runs the chains one after another.
    macro_rules! add_groups {
        ($($group:literal),*) => {$(
            for (dots, term) in dots.iter_mut().zip(terms) {
                let _broadcast: __m512i;
                // SAFETY: this reads four bytes of `term.integers`, with the function's features.
                unsafe {
                    asm!(
                        "vpbroadcastd {x}, dword ptr [{integers} + {offset}]",
                        "vpdpbusd {low}, {low_weights}, {x}",
                        "vpdpbusd {high}, {high_weights}, {x}",
                        x = out(zmm_reg) _broadcast,
                        integers = in(reg) &term.integers,
                        offset = const 4 * $group,
                        low = inout(zmm_reg) dots[0],
                        high = inout(zmm_reg) dots[1],
                        low_weights = in(zmm_reg) weights.integers[0][$group],
                        high_weights = in(zmm_reg) weights.integers[1][$group],
                        options(readonly, nostack, preserves_flags),
                    );
                }
            }
        )*};
    }
    add_groups!(0, 1, 2, 3, 4, 5, 6, 7);
    dots
}

#[inline]
#[target_feature(enable = "avx512f")]
fn add_scaled(
    sums: [__m512; 2],
    dots: [__m512i; 2],
    weights: &Weights,
    term: &Term,
) -> [__m512; 2] {
    let add = |half: usize| {
        let scale = _mm512_mul_ps(weights.scales[half], _mm512_set1_ps(term.scale));
        _mm512_fmadd_ps(_mm512_cvtepi32_ps(dots[half]), scale, sums[half])
    };
    [add(0), add(1)]
}

#[inline(always)]
fn load_words(words: &[u32]) -> __m512i {
    pod_read_unaligned(cast_slice(&words[..16]))
}

impl Lanes for Avx512 {
    type Vector = __m512;
    const WIDTH: usize = 16;

    #[inline(always)]
    fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn enabled<R>(work: impl FnOnce() -> R) -> R {
            work()
        }
        // SAFETY: `self` exists only if the CPU has these features.
        unsafe { enabled(work) }
    }

    #[inline(always)]
    fn splat(self, value: f32) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_set1_ps(value) }
    }

    #[inline(always)]
    fn load(self, values: &[f32]) -> __m512 {
        pod_read_unaligned(cast_slice(&values[..16]))
    }

    #[inline(always)]
    fn store(self, vector: __m512, values: &mut [f32]) {
        values[..16].copy_from_slice(&cast::<_, [f32; 16]>(vector));
    }

    #[inline(always)]
    fn mul(self, a: __m512, b: __m512) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_mul_ps(a, b) }
    }

    #[inline(always)]
    fn mul_add(self, a: __m512, b: __m512, c: __m512) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        unsafe { _mm512_fmadd_ps(a, b, c) }
    }

    #[inline(always)]
    fn widen_bf16(self, words: &[u32]) -> [__m512; 2] {
        let words = load_words(words);
        // SAFETY: `self` proves AVX-512.
        cast(unsafe {
            [_mm512_slli_epi32::<16>(words), _mm512_and_si512(words, _mm512_set1_epi32(-1 << 16))]
        })
    }

    #[inline(always)]
    fn decode_e2m1(self, words: &[u32], shift: u32) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        unsafe {
            let codes = _mm512_srlv_epi32(load_words(words), _mm512_set1_epi32(shift as i32));
            _mm512_permutexvar_ps(codes, _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(E2M1_X2))))
        }
    }

    #[inline(always)]
    fn decode_scale(self, words: &[u32], shift: u32) -> __m512 {
        // SAFETY: `self` proves AVX-512.
        let scale = cast(unsafe {
            let moved = _mm512_rolv_epi32(load_words(words), _mm512_set1_epi32(23 - shift as i32));
            let exponent = _mm512_and_si512(moved, _mm512_set1_epi32(255 << 23));
            _mm512_max_epi32(exponent, _mm512_set1_epi32(1 << 22))
        });
        self.mul_add(scale, self.splat(-0.5), scale)
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: every x86-64 CPU has the instruction, and it never faults.
        unsafe { _mm_prefetch::<_MM_HINT_T1>(address.cast()) }
    }
}
