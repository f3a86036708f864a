//! An expert's way to the card: a copy into a staging buffer, and a kernel that lays it out.

use std::ops::Range;

use super::Card;
use super::driver::{Event, Queue, arguments};
use super::memory::Memory;
use crate::compute::formats::{BLOCK, MOST_RUNS, PANEL};
use crate::compute::{Expert, Mxfp4Runs};

/// Experts on the bus at once: enough that it never waits for the host's thread.
pub const TRANSFERS_IN_FLIGHT: usize = 6;
/// Staging buffers that stay idle between two uses, so that a copy need not wait for the kernel
/// that empties one.
pub const IDLE_STAGING_BUFFERS: usize = 4;

/// The room for an expert and for the gaps between its pieces, which are copied along with them. One long copy
/// is a third faster than a copy for each piece.
pub fn staging_bytes(expert_bytes: usize) -> usize {
    expert_bytes + expert_bytes / 128
}

/// Where one matrix lies in a staging buffer, as in `source/packing.cuh`.
#[derive(Clone, Copy, Default, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct StagedMatrix {
    panels_per_run: u32,
    scales: u32,
    runs: [u32; MOST_RUNS],
}

/// Memory of the host's that crosses in one copy.
struct Stretch {
    from: Range<*const u8>,
    /// Its offset in the staging buffer.
    to: usize,
}

/// Gate, up and down, each as large as released.
pub struct LoadedExpert {
    pub(super) memory: Memory,
    pub(super) inner: usize,
}

/// Where an expert arrives as it was released.
pub struct StagingBuffer {
    memory: Memory,
    filled: Event,
    emptied: Event,
}

impl Drop for StagingBuffer {
    fn drop(&mut self) {
        self.filled.wait();
    }
}

/// An expert on its way. Dropping it waits for the copy.
pub struct ExpertCopy {
    buffer: StagingBuffer,
    matrices: [StagedMatrix; 3],
    latent: usize,
    inner: usize,
}

impl ExpertCopy {
    pub fn has_arrived(&self) -> bool {
        self.buffer.filled.has_passed()
    }
}

impl Card {
    /// Copies into a staging buffer, in a queue beside the computing.
    pub(super) fn start_copy(&self, Expert { gate, up, down }: &Expert) -> ExpertCopy {
        let parts = Vec::from_iter([gate, up, down].into_iter().flat_map(Mxfp4Runs::parts));
        let bytes = parts.iter().map(|part| part.len()).sum();
        let buffer = self.staging_buffer(staging_bytes(bytes));
        let stretches = self.stretches(parts, buffer.memory.bytes - bytes);
        buffer.emptied.hold_back(Queue::Copies);
        for Stretch { from, to } in &stretches {
            // SAFETY: a stretch is one borrowed part, or lies within one pin.
            unsafe { buffer.memory.start_writing_range(*to, from.clone(), Queue::Copies) };
        }
        buffer.filled.mark(Queue::Copies);
        let matrices = [gate, up, down].map(|matrix| StagedMatrix::new(matrix, &stretches));
        ExpertCopy { buffer, matrices, latent: gate.columns(), inner: down.columns() }
    }

    fn staging_buffer(&self, bytes: usize) -> StagingBuffer {
        let mut idle = self.staging.lock().expect("no holder panics");
        idle.retain(|buffer| buffer.memory.bytes == bytes);
        let reused = if idle.len() > IDLE_STAGING_BUFFERS { idle.pop_front() } else { None };
        reused.unwrap_or_else(|| {
            let memory = Memory::new(&self.driver, bytes);
            let emptied = Event::new(&self.driver);
            emptied.mark(Queue::Compute);
            StagingBuffer { memory, filled: Event::new(&self.driver), emptied }
        })
    }

    /// Joins neighbouring parts, over gaps of `spare_bytes` in all. Each part starts on a word.
    fn stretches(&self, mut parts: Vec<&[u8]>, mut spare_bytes: usize) -> Vec<Stretch> {
        parts.sort_by_key(|part| part.as_ptr());
        let mut stretches = Vec::<Stretch>::new();
        let mut end = 0;
        for part in parts {
            let from = part.as_ptr_range();
            if let Some(last) = stretches.last_mut()
                && let Some(gap) = from.start.addr().checked_sub(last.from.end.addr())
                && gap <= spare_bytes
                && gap.is_multiple_of(size_of::<u32>())
                && self.driver.is_pinned(last.from.start.addr()..from.end.addr())
            {
                last.from.end = from.end;
                spare_bytes -= gap;
                end += gap;
            } else {
                stretches.push(Stretch { from, to: end });
            }
            end += part.len();
        }
        stretches
    }

    /// Waits for the copy, and lays the expert out for the kernels.
    pub(super) fn finish_copy(
        &self,
        ExpertCopy { buffer, matrices, latent, inner }: ExpertCopy,
    ) -> LoadedExpert {
        buffer.filled.wait();
        let blocks = 3 * latent * inner / BLOCK;
        let memory = Memory::new(&self.driver, blocks * (BLOCK / 2 + 1));
        let matrices: [u64; 3 * size_of::<StagedMatrix>() / 8] = bytemuck::cast(matrices);
        let arguments = arguments![&buffer.memory, &matrices, &memory, latent, inner];
        self.driver.launch_over("turn_expert", blocks, arguments);
        buffer.emptied.mark(Queue::Compute);
        let mut idle = self.staging.lock().expect("no holder panics");
        if idle.len() < IDLE_STAGING_BUFFERS + TRANSFERS_IN_FLIGHT {
            idle.push_back(buffer);
        }
        LoadedExpert { memory, inner }
    }
}

impl StagedMatrix {
    fn new(matrix: &Mxfp4Runs, stretches: &[Stretch]) -> Self {
        let offset = |part: &[u8]| {
            let holds = |stretch: &&Stretch| stretch.from.contains(&part.as_ptr());
            let Stretch { from, to } = stretches.iter().find(holds).expect("each part is copied");
            (to + (part.as_ptr().addr() - from.start.addr())) as u32
        };
        let codes = Vec::from_iter(matrix.runs());
        let panels_per_run = (codes[0].len() / (PANEL * matrix.columns() / 2)) as u32;
        let mut staged =
            Self { panels_per_run, scales: offset(matrix.scales()), ..Self::default() };
        for (place, run) in staged.runs[..codes.len()].iter_mut().zip(codes) {
            *place = offset(run);
        }
        staged
    }
}
