//! Made-up weights: each is a pure function of the seed, its tensor's name and its index.

use half::bf16;
use rayon::prelude::*;
use safetensors::Dtype;

use crate::checkpoint::tensors::Tensor;
use crate::checkpoint::vision::PATCH_VALUES;

/// Elements that one thread makes at a time. A multiple of eight, so pieces start on whole words.
const PIECE_ELEMENTS: usize = 1 << 16;

pub struct Values {
    key: u64,
    element_bytes: usize,
    kind: Kind,
}

enum Kind {
    Codes,
    Scales { lowest: u8 },
    Floats { dtype: Dtype, gain: f64, offset: f64 },
}

impl Values {
    pub fn new(tensor: &Tensor, seed: u64) -> Self {
        let fnv1a = |hash: u64, byte| (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        let key = tensor.name.bytes().fold(0xcbf2_9ce4_8422_2325, fnv1a).wrapping_add(seed);
        let kind = if tensor.name.ends_with("weight_packed") {
            Kind::Codes
        } else if tensor.name.ends_with("weight_scale") {
            Kind::Scales { lowest: (125 - (32 * tensor.shape[1]).ilog2().div_ceil(2)) as u8 }
        } else {
            let (gain, offset) = gain_and_offset(tensor);
            Kind::Floats { dtype: tensor.dtype, gain, offset }
        };
        Self { key, element_bytes: tensor.element_bytes(), kind }
    }

    /// Writes the stored bytes from element `first` on, which is a multiple of eight.
    pub fn fill(&self, first: usize, out: &mut [u8]) {
        let pieces = out.par_chunks_mut(PIECE_ELEMENTS * self.element_bytes).enumerate();
        pieces.for_each(|(piece, out)| self.fill_piece(first + piece * PIECE_ELEMENTS, out));
    }

    fn fill_piece(&self, first: usize, out: &mut [u8]) {
        match self.kind {
            Kind::Codes => self.fill_noise(first, out),
            Kind::Scales { lowest } => {
                self.fill_noise(first, out);
                for byte in out.iter_mut() {
                    *byte = *byte % 3 + lowest;
                }
            }
            Kind::Floats { dtype, gain, offset } => {
                let mut draws = vec![0; 2 * out.len() / self.element_bytes];
                self.fill_noise(2 * first, &mut draws);
                let values = draws
                    .as_chunks()
                    .0
                    .iter()
                    .map(|&draw| value(u16::from_le_bytes(draw), gain, offset));
                if dtype == Dtype::F32 {
                    for (out, value) in out.as_chunks_mut().0.iter_mut().zip(values) {
                        *out = value.to_le_bytes();
                    }
                } else {
                    for (out, value) in out.as_chunks_mut().0.iter_mut().zip(values) {
                        *out = bf16::from_f32(value).to_le_bytes();
                    }
                }
            }
        }
    }

    /// SplitMix64's output as little-endian words, from byte `first` on.
    fn fill_noise(&self, first: usize, out: &mut [u8]) {
        let word = |index: usize| {
            let z = ((first / 8 + index + 1) as u64)
                .wrapping_mul(0x9e37_79b9_7f4a_7c15)
                .wrapping_add(self.key);
            let z = (z ^ z >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
            let z = (z ^ z >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
            (z ^ z >> 31).to_le_bytes()
        };
        let (words, rest) = out.as_chunks_mut();
        for (index, out) in words.iter_mut().enumerate() {
            *out = word(index);
        }
        rest.copy_from_slice(&word(words.len())[..rest.len()]);
    }
}

/// Mostly uniform, with tails like those of trained weights.
fn value(draw: u16, gain: f64, offset: f64) -> f32 {
    let x = (f64::from(draw) - 32767.5) / 32768.0;
    let tail = (0..5).fold(x, |power, _| power * power);
    (offset + gain * (x + 2.0 * x * tail)) as f32
}

/// Chosen so that activations keep a sane size, and each known mistake moves the logits.
fn gain_and_offset(tensor: &Tensor) -> (f64, f64) {
    let mut parts = tensor.name.strip_suffix(".weight").unwrap_or(&tensor.name).rsplit('.');
    let matrix = |gain: f64| (gain / (tensor.shape[1] as f64).sqrt(), 0.0);
    match parts.next().unwrap_or_default() {
        "embed_tokens" => (1.4, 0.0),
        "A_log" | "bias" => (0.25, 0.0),
        "dt_bias" => (2.0, -5.0),
        "e_score_correction_bias" => (0.05, 0.0),
        name if name.ends_with("conv1d") => (0.7, 0.0),
        name if name.ends_with("norm") => (0.25, 1.0),
        // All that the tower adds to its running sum is faint, which makes the epsilon of its norms visible.
        "norm0" | "norm1" => (0.25, 1.0),
        "pos_emb" => (0.014, 0.0),
        "proj" => (0.028 / (PATCH_VALUES as f64).sqrt(), 0.0),
        "wqkv" => matrix(1.75),
        "wo" | "fc1" => matrix(0.007),
        "fc0" => matrix(2.1),
        // The projector's two matrices.
        "0" => matrix(2.1),
        "2" => matrix(0.028),
        "gate_proj" | "q_b_proj" | "lm_head" => matrix(2.8),
        "up_proj" => matrix(5.6),
        "down_proj" => matrix(0.175),
        "routed_expert_up_proj" => matrix(0.35),
        // A faint query latent makes the epsilon of its norm visible.
        "q_a_proj" => matrix(0.014),
        _ => matrix(1.4),
    }
}
