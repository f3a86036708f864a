//! The innermost loops, once for each instruction set. `scalar` is the definition; the others
//! reproduce its bits.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
mod lanes;
#[cfg(target_arch = "aarch64")]
mod neon;
mod scalar;
#[cfg(test)]
mod tests;

use anyhow::{Context, Result};

use super::formats::{Bf16Column, F32Panel, Floats, Int8Block, Mxfp4, PANEL, Sums, Term, Terms};
use lanes::Lanes;

/// One token's inputs to a KDA head, each as long as the head is wide.
#[derive(Clone, Copy)]
pub struct DeltaStep<'a> {
    pub q: &'a [f32],
    pub k: &'a [f32],
    pub decay: &'a [f32],
    pub beta: f32,
}

/// Products of one panel with 8-bit activations. `sums` has a zeroed entry for each row.
pub trait IntegerLoops {
    /// Brings one block's terms of so many `rows` into the form that [`Self::int8`] takes. They are then
    /// of no use for anything else.
    fn prepare_for_int8(&self, _terms: &mut [Term], _rows: usize) {}
    fn int8(&self, panel: &[Int8Block], x: Terms, sums: &mut [Sums]);
    fn mxfp4(&self, panel: Mxfp4, x: Terms, sums: &mut [Sums]);
}

/// Products of one panel with f32 activations, which overwrite `sums`; and KDA's recurrence.
pub trait FloatLoops {
    fn bf16(&self, panel: &[Bf16Column], x: Floats, sums: &mut [Sums]);
    fn f32(&self, panel: F32Panel, x: Floats, sums: &mut [Sums]) {
        sums.fill(Sums::default());
        self.add_f32(panel, x, sums);
    }
    /// Goes on from `sums` instead.
    fn add_f32(&self, panel: F32Panel, x: Floats, sums: &mut [Sums]);
    fn mxfp4_exact(&self, panel: Mxfp4, x: Floats, sums: &mut [Sums]);
    /// Advances 32 value channels of a head's state, `[key][value]`, and returns their outputs.
    fn delta_step(&self, state: &mut [[f32; PANEL]], step: DeltaStep, v: &[f32; PANEL]) -> Sums;
}

pub trait Loops: IntegerLoops + FloatLoops {}

impl<T: IntegerLoops + FloatLoops> Loops for T {}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum KernelChoice {
    /// The fastest that this CPU runs
    #[default]
    Auto,
    Scalar,
    Avx2,
    Avx512,
    Neon,
}

/// A set of kernels. One exists only after its instructions were found on this CPU.
#[derive(Clone, Copy, Debug)]
pub enum Kernels {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
}

impl Kernels {
    /// Every set that this CPU runs, slowest first.
    pub fn available() -> Vec<Self> {
        let mut sets = vec![Self::Scalar];
        #[cfg(target_arch = "x86_64")]
        sets.extend(avx2::Avx2::detect().map(Self::Avx2));
        #[cfg(target_arch = "x86_64")]
        sets.extend(avx512::Avx512::detect().map(Self::Avx512));
        #[cfg(target_arch = "aarch64")]
        sets.extend(neon::Neon::detect().map(Self::Neon));
        sets
    }

    pub fn fastest() -> Self {
        *Self::available().last().expect("the scalar set runs anywhere")
    }

    pub fn choose(choice: KernelChoice) -> Result<Self> {
        let wanted = format!("{choice:?}").to_lowercase();
        let sets = Self::available();
        let fits = |set: &&Self| choice == KernelChoice::Auto || set.name().starts_with(&wanted);
        sets.iter().rfind(fits).copied().with_context(|| {
            let names: Vec<_> = sets.iter().map(|set| set.name()).collect();
            format!(
                "this CPU cannot run the {wanted} kernels; it runs {}.\nUse --kernels auto.",
                names.join(", ")
            )
        })
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Scalar => "scalar",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(avx2) => avx2.name(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(neon) => neon.name(),
        }
    }

    pub fn loops(&self) -> &dyn Loops {
        match self {
            Self::Scalar => &scalar::Scalar,
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(set) => set,
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(set) => set,
            #[cfg(target_arch = "aarch64")]
            Self::Neon(set) => set,
        }
    }

    /// Runs plain Rust compiled for this set's instructions. Rust neither fuses nor reorders float
    /// operations, so only the speed changes. Mark `work` and all it calls `#[inline(always)]`.
    #[inline(always)]
    pub fn vectorize<R>(self, work: impl FnOnce() -> R) -> R {
        match self {
            Self::Scalar => work(),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(set) => set.vectorize(work),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(set) => set.vectorize(work),
            #[cfg(target_arch = "aarch64")]
            Self::Neon(set) => set.vectorize(work),
        }
    }
}
