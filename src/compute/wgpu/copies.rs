//! Where shaders find the weights: in the adopted pages, or in a discrete card's copy of them.

use std::collections::HashMap;

use anyhow::{Context, Result};

use super::Gpu;
use super::memory::Place;
use super::operands::Run;
use super::workspace::{Workspace, card_buffer};

/// Parts that lie no further apart cross the bus in one copy, with the gap.
const WIDEST_GAP: u64 = 1 << 14;

impl Gpu {
    /// The places of each run's weights and scales. Copies that they need go to `encoder`.
    pub(super) fn places(
        &self,
        runs: &[&Run],
        workspace: &mut Workspace,
        encoder: &mut wgpu::CommandEncoder,
    ) -> Result<Vec<[Place; 2]>> {
        let find = |part| self.memory.find(part).context("its weights are no longer adopted");
        let mut parts = runs
            .iter()
            .flat_map(|run| [run.weights, run.scales.unwrap_or(run.weights)])
            .map(|part| Ok((find(part)?, part)))
            .collect::<Result<Vec<_>>>()?;
        if self.is_discrete && runs[0].scales.is_some() {
            self.copy_experts(&mut parts, workspace, encoder);
        } else if self.is_discrete {
            for (place, part) in &mut parts {
                *place = self.copy_for_layer(place, part);
            }
        }
        Ok(parts.chunks(2).map(|pair| [pair[0].0.clone(), pair[1].0.clone()]).collect())
    }

    /// All tiles of a pass use a trunk matrix, so its copy lasts until [`Gpu::end_layer`].
    fn copy_for_layer(&self, from: &Place, matrix: &[u8]) -> Place {
        let mut copies = self.layer_copies.lock().expect("no holder panics");
        let copy = copies.entry(matrix.as_ptr().addr()).or_insert_with(|| {
            let bytes = matrix.len() as u64;
            let copy = card_buffer(&self.device, bytes);
            // Another thread may find the copy at once, so it is queued before the lock is let go.
            let mut encoder = self.device.create_command_encoder(&Default::default());
            encoder.copy_buffer_to_buffer(&from.buffer, from.offset, &copy, 0, bytes);
            self.queue.submit([encoder.finish()]);
            copy
        });
        Place { buffer: copy.clone(), offset: 0 }
    }

    /// Lays the parts end to end in the workspace, and changes their places to that.
    fn copy_experts(
        &self,
        parts: &mut [(Place, &[u8])],
        workspace: &mut Workspace,
        encoder: &mut wgpu::CommandEncoder,
    ) {
        let mut by_address = Vec::from_iter(parts.iter());
        by_address.sort_by_key(|(_, part)| part.as_ptr());
        // Each copy's source, its offset in the workspace, and its size.
        let mut copies = Vec::<(Place, u64, u64)>::new();
        let mut offsets = HashMap::new();
        for (place, part) in by_address {
            let joins = copies.last().is_some_and(|(from, _, bytes)| {
                from.buffer == place.buffer && place.offset <= from.offset + bytes + WIDEST_GAP
            });
            if !joins {
                let end = copies.last().map_or(0, |(_, to, bytes)| to + bytes);
                copies.push((place.clone(), end, 0));
            }
            let (from, to, bytes) = copies.last_mut().expect("there is one now");
            let within = place.offset - from.offset;
            *bytes = (within + part.len() as u64).max(*bytes);
            offsets.insert(part.as_ptr(), *to + within);
        }
        let needed = copies.last().map_or(0, |(_, to, bytes)| to + bytes);
        workspace.experts.take_if(|buffer| buffer.size() < needed);
        let experts = workspace.experts.get_or_insert_with(|| card_buffer(&self.device, needed));
        for (from, to, bytes) in copies {
            encoder.copy_buffer_to_buffer(&from.buffer, from.offset, experts, to, bytes);
        }
        for (place, part) in parts {
            *place = Place { buffer: experts.clone(), offset: offsets[&part.as_ptr()] };
        }
    }

    /// The host may now refill the trunk's matrices, so their copies go.
    pub fn end_layer(&self) {
        self.layer_copies.lock().expect("no holder panics").clear();
    }
}
