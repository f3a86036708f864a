//! Turns an expert's places in the shards into aligned reads, and the bytes read into matrices.

use std::ops::Range;
use std::sync::Arc;

use crate::checkpoint::{Checkpoint, Config, tensors};
use crate::io::{DirectFile, Extent};
use crate::kernels::{Expert, Mxfp4};

#[derive(Clone, Copy)]
pub struct Layout {
    part_bytes: [usize; 6],
    latent: usize,
    inner: usize,
}

/// Where each of an expert's six tensors lies in its buffer.
pub type Parts = [Range<usize>; 6];

impl Layout {
    pub fn new(config: &Config) -> Self {
        Self {
            part_bytes: tensors::expert(config, 0, 0).map(|tensor| tensor.bytes()),
            latent: config.routed_expert_hidden_size,
            inner: config.moe_intermediate_size,
        }
    }

    pub fn expert_bytes(&self) -> usize {
        self.part_bytes.iter().sum()
    }

    /// Room for any expert, even in a re-saved copy that keeps its tensors apart.
    pub fn buffer_bytes(&self) -> usize {
        self.part_bytes.iter().map(|&bytes| Extent::room_for(bytes)).sum()
    }

    /// Neighbouring tensors are read together; in the release that is all six.
    pub fn plan(
        &self,
        checkpoint: &Checkpoint,
        layer: usize,
        expert: usize,
    ) -> (Vec<(Arc<DirectFile>, Extent)>, Parts) {
        let places = checkpoint.expert(layer, expert);
        let mut order = [0, 1, 2, 3, 4, 5];
        order.sort_by_key(|&part| places[part].start);
        let mut extents: Vec<(Arc<DirectFile>, Extent)> = Vec::new();
        let mut parts = Parts::default();
        let mut span_start = 0;
        for part in order {
            let (place, bytes) = (places[part], self.part_bytes[part]);
            match extents.last_mut() {
                Some((file, last))
                    if Arc::ptr_eq(file, place.file)
                        && last.offset + last.end as u64 == place.start =>
                {
                    last.end += bytes;
                }
                last => {
                    span_start += last.map_or(0, |(_, last)| last.span_bytes());
                    extents.push((Arc::clone(place.file), Extent::covering(place.start, bytes)));
                }
            }
            let end = span_start + extents[extents.len() - 1].1.end;
            parts[part] = end - bytes..end;
        }
        (extents, parts)
    }

    pub fn view<'a>(&self, buffer: &'a [u8], parts: &Parts) -> Expert<'a> {
        let matrix = |first: usize, columns| {
            Mxfp4::new(&buffer[parts[first].clone()], &buffer[parts[first + 1].clone()], columns)
        };
        Expert {
            gate: matrix(0, self.latent),
            down: matrix(2, self.inner),
            up: matrix(4, self.latent),
        }
    }
}
