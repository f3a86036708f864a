//! How an expert is cut for reading and for checksums. The cut is part of the checksums' format.

use std::fmt;
use std::ops::Range;

use super::{Config, tensors};
use crate::compute::MOST_RUNS;
use crate::compute::{Expert, Mxfp4Runs, PANEL};

const PIECE_BYTES: usize = 1 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ExpertId {
    pub layer: usize,
    pub number: usize,
}

impl fmt::Display for ExpertId {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "expert {} of layer {}", self.number, self.layer)
    }
}

/// A stretch of one of an expert's six tensors.
#[derive(Clone, Debug, PartialEq)]
pub struct Piece {
    pub part: usize,
    /// Where the piece starts in that tensor.
    pub offset: usize,
    /// Where the piece lies in the expert's file.
    pub in_file: Range<usize>,
}

impl Piece {
    pub fn bytes(&self) -> usize {
        self.in_file.len()
    }
}

/// Each tensor of codes is cut into equal runs of whole panels, so that the kernels can use the
/// pieces wherever they lie. A tensor of scales is one piece. K3's experts have 21.
#[derive(Clone)]
pub struct Pieces {
    pub list: Vec<Piece>,
    latent: usize,
    inner: usize,
}

impl Pieces {
    pub fn new(config: &Config) -> Self {
        Self::of_about(config, PIECE_BYTES)
    }

    /// Pieces of about `piece_bytes`, for a scaled-down model that should be cut like the real one.
    pub fn of_about(config: &Config, piece_bytes: usize) -> Self {
        let mut list = Vec::new();
        let mut start = 0;
        for (part, tensor) in tensors::expert(config, 0, 0).iter().enumerate() {
            let bytes = tensor.bytes();
            let panels = tensor.shape[0] / PANEL;
            let runs = if part % 2 == 0 { bytes.div_ceil(piece_bytes).min(MOST_RUNS) } else { 1 };
            let run = panels.div_ceil(runs) * (bytes / panels);
            list.extend((0..bytes).step_by(run).map(|offset| Piece {
                part,
                offset,
                in_file: start + offset..start + bytes.min(offset + run),
            }));
            start += bytes;
        }
        Self { list, latent: config.routed_expert_hidden_size, inner: config.moe_intermediate_size }
    }

    pub fn expert_bytes(&self) -> usize {
        self.list.last().map_or(0, |piece| piece.in_file.end)
    }

    /// `bytes` gives a piece by its index.
    pub fn view<'a>(&self, bytes: impl Fn(usize) -> &'a [u8]) -> Expert<'a> {
        let of_part = |part: usize| {
            (0..self.list.len()).filter(move |&index| self.list[index].part == part).map(&bytes)
        };
        let matrix = |codes: usize, columns| {
            let scales = of_part(codes + 1).next().expect("each tensor has a piece");
            Mxfp4Runs::new(of_part(codes).collect(), scales, columns)
        };
        Expert {
            gate: matrix(0, self.latent),
            down: matrix(2, self.inner),
            up: matrix(4, self.latent),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::fixtures::release_config;

    #[test]
    fn the_cut_of_a_real_expert_never_changes() {
        let pieces = Pieces::new(&release_config());
        let outer = [[917_504; 6].as_slice(), &[344_064]].concat();
        let down = [[933_888; 5].as_slice(), &[835_584, 344_064]].concat();
        assert_eq!(
            Vec::from_iter(pieces.list.iter().map(Piece::bytes)),
            [&outer[..], &down, &outer].concat()
        );
        let starts = pieces.list.iter().filter(|piece| piece.offset == 0);
        assert_eq!(
            Vec::from_iter(starts.map(|piece| piece.in_file.start)),
            [0, 5_505_024, 5_849_088, 11_354_112, 11_698_176, 17_203_200]
        );
    }
}
