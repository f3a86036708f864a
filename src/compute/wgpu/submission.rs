//! One round trip to the GPU, and the proof that all of it was done.

use std::num::NonZero;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use wgpu::{BindGroupEntry, BindingResource, BufferBinding};

use super::Gpu;
use super::operands::{Product, TermPair};
use super::shaders::Shader;
use super::tiles::{BINDING_ALIGNMENT, Dispatch, MOST_TILES, Tile, Tiling};
use super::workspace::{TABLE_BYTES, Workspace};

/// A submission takes well under a second on any real GPU.
const PATIENCE: Duration = Duration::from_secs(120);
/// Stamps are floats, and so count only this far.
const STAMPS: usize = 1 << 24;

impl Gpu {
    /// The workspace holds `pairs` of terms. Each product's results go to its range of the workspace's floats.
    pub(super) fn submit(
        &self,
        workspace: &mut Workspace,
        pairs: usize,
        products: &[Product],
        outs: &[Range<usize>],
    ) -> Result<()> {
        let mut encoder = self.device.create_command_encoder(&Default::default());
        let runs = Vec::from_iter(products.iter().map(|product| product.weights.runs()));
        let places =
            self.places(&Vec::from_iter(runs.iter().flatten()), workspace, &mut encoder)?;
        let mut places = places.iter();
        let mut tiling = Tiling::new(self.most_binding_bytes);
        for ((product, runs), out) in products.iter().zip(&runs).zip(outs) {
            for (run, places) in runs.iter().zip(&mut places) {
                tiling.add(product, run, places, out.start);
            }
        }
        let tiles = tiling.count();
        ensure!(tiles <= MOST_TILES, "a submission has {tiles} tiles");
        let number = self.submissions.fetch_add(1, Relaxed);
        let stamp = (1 + number % (STAMPS - 1)) as f32;
        let tables = write_table(workspace, &tiling.dispatches, stamp);

        let Workspace { input, output, .. } = &*workspace;
        let terms = TABLE_BYTES as u64..(TABLE_BYTES + pairs * size_of::<TermPair>()) as u64;
        if let Some(copy) = &input.copy {
            for Range { start, end } in [0..tables.last().map_or(0, |last| last.end), terms.clone()]
            {
                encoder.copy_buffer_to_buffer(&input.adopted, start, copy, start, end - start);
            }
        }
        let results = 0..(outs.last().map_or(0, |last| last.end) * size_of::<f32>()) as u64;
        let mut pass = encoder.begin_compute_pass(&Default::default());
        for (Dispatch { weights, scales, tile_rows, tiles }, table) in
            tiling.dispatches.iter().zip(tables)
        {
            let format = products[0].weights.format();
            let shader = Shader { format, tile_rows: *tile_rows, ..self.shader };
            pass.set_pipeline(&self.pipeline(shader)?);
            let bindings = self.bind([
                (input.bound(), table),
                (input.bound(), terms.clone()),
                (&weights.buffer, weights.bytes.clone()),
                (&scales.buffer, scales.bytes.clone()),
                (output.bound(), results.clone()),
            ]);
            pass.set_bind_group(0, &bindings, &[]);
            let workgroups = tiles.len() as u32;
            #[cfg(test)]
            let workgroups = self.inject_fault(number, workgroups);
            pass.dispatch_workgroups(workgroups, 1, 1);
        }
        drop(pass);
        if let Some(copy) = &output.copy {
            encoder.copy_buffer_to_buffer(copy, 0, &output.adopted, 0, results.end);
        }
        // Nothing is mapped, but only this makes the results visible to the host.
        let for_host =
            wgpu::BufferTransition { buffer: &output.adopted, state: wgpu::BufferUses::MAP_READ };
        encoder.transition_resources([for_host].into_iter(), std::iter::empty());
        self.finish(encoder)?;
        let done = workspace.floats()[..tiles].iter().filter(|&&found| found == stamp).count();
        ensure!(done == tiles, "it has done only {done} of {tiles} tiles");
        Ok(())
    }

    fn bind(&self, parts: [(&wgpu::Buffer, Range<u64>); 5]) -> wgpu::BindGroup {
        let entry = |((buffer, bytes), binding): ((_, Range<u64>), u32)| {
            let size = NonZero::new(bytes.end - bytes.start);
            let resource =
                BindingResource::Buffer(BufferBinding { buffer, offset: bytes.start, size });
            BindGroupEntry { binding, resource }
        };
        let entries = Vec::from_iter(parts.into_iter().zip(0..).map(entry));
        self.device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout: &self.pipelines.bindings,
            entries: &entries,
        })
    }

    fn finish(&self, encoder: wgpu::CommandEncoder) -> Result<()> {
        self.memory.native.keep_resident();
        let submission_index = self.queue.submit([encoder.finish()]);
        ensure!(submission_index.is_some(), "it has refused a submission");
        let wait = wgpu::PollType::Wait { submission_index, timeout: Some(PATIENCE) };
        self.device.poll(wait).context("it does not answer")?;
        match self.driver_error.get() {
            Some(error) => bail!("{error}"),
            None => Ok(()),
        }
    }
}

/// Returns where each dispatch's tiles lie, in bytes.
fn write_table(workspace: &mut Workspace, dispatches: &[Dispatch], stamp: f32) -> Vec<Range<u64>> {
    let table = workspace.table_mut();
    let mut stamp_places = 0..;
    let mut start = 0;
    let mut write = |Dispatch { tiles, .. }: &Dispatch| {
        for ((place, tile), stamp_at) in table[start..].iter_mut().zip(tiles).zip(&mut stamp_places)
        {
            *place = *tile;
            place.stamp_at = stamp_at;
            place.stamp = stamp;
        }
        let bytes = [start, start + tiles.len()].map(|index| (index * size_of::<Tile>()) as u64);
        start = bytes[1].next_multiple_of(BINDING_ALIGNMENT) as usize / size_of::<Tile>();
        bytes[0]..bytes[1]
    };
    dispatches.iter().map(&mut write).collect()
}
