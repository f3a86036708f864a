//! A layer's attention, of either kind, in two halves. Only the second needs the sequences, so one tile's first
//! half can run beside the second half of the tile before.

use super::kda::{self, Kda};
use super::mla::{self, Mla};
use super::sequence::Runs;
use super::spine::Spine;
use crate::compute::Device;

pub enum Attention<D: Device> {
    Kda(Kda<D>),
    Mla(Mla<D>),
}

pub enum Prepared<D: Device> {
    Kda(kda::Prepared<D>),
    Mla(mla::Prepared<D>),
}

impl<D: Device> Attention<D> {
    /// `has_pending` says whether any sequence has accepted drafts that this layer has yet to take in.
    pub fn prepare(&self, d: &D, w: &Spine<D>, x: D::Rows, has_pending: bool) -> Prepared<D> {
        match self {
            Self::Kda(kda) => Prepared::Kda(kda.prepare(d, w, x, has_pending)),
            Self::Mla(mla) => Prepared::Mla(mla.prepare(d, w, &x)),
        }
    }

    pub fn finish(&self, d: &D, w: &Spine<D>, prepared: Prepared<D>, runs: Runs<D>) -> D::Rows {
        match (self, prepared) {
            (Self::Kda(kda), Prepared::Kda(prepared)) => kda.finish(d, w, prepared, runs),
            (Self::Mla(mla), Prepared::Mla(prepared)) => mla.finish(d, w, prepared, runs),
            _ => unreachable!("a layer finishes what it has prepared"),
        }
    }
}
