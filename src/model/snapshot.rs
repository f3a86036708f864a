//! A sequence's state as plain floats, and the memory that sequences take together.

use std::io;
use std::ops::Range;

use super::footprint::history_widths;
use super::{Sequence, footprint, kda};
use crate::checkpoint::Config;
use crate::compute::Device;

/// Both directions go layer by layer, so that no second copy of a whole state is ever held.
impl<D: Device> Sequence<D> {
    pub fn write_history(
        &self,
        d: &D,
        config: &Config,
        positions: Range<usize>,
        mut write: impl FnMut(&[f32]) -> io::Result<()>,
    ) -> io::Result<()> {
        for (layer, state) in self.layers.iter().enumerate() {
            for (history, width) in
                [&state.entries, &state.index_keys].into_iter().zip(history_widths(config, layer))
            {
                if width > 0 {
                    write(
                        &d.export_history(history, positions.clone()).map_err(io::Error::other)?,
                    )?;
                }
            }
        }
        Ok(())
    }

    /// Adds `count` positions. `read` returns so many floats.
    pub fn read_history(
        &mut self,
        d: &D,
        config: &Config,
        count: usize,
        mut read: impl FnMut(usize) -> io::Result<Vec<f32>>,
    ) -> io::Result<()> {
        for (layer, state) in self.layers.iter_mut().enumerate() {
            for (history, width) in [&mut state.entries, &mut state.index_keys]
                .into_iter()
                .zip(history_widths(config, layer))
            {
                if width > 0 {
                    d.import_history(history, &read(count * width)?, width);
                }
            }
        }
        self.positions += count;
        Ok(())
    }

    /// Writes the KDA states of a sequence that has at least one position.
    pub fn write_recurrent(
        &self,
        d: &D,
        mut write: impl FnMut(&[f32]) -> io::Result<()>,
    ) -> io::Result<()> {
        if !self.is_settled() {
            return Err(io::Error::other("the trunk could not be read to bring it up to date"));
        }
        for delta in self.layers.iter().flat_map(|state| &state.delta) {
            write(&d.export_delta(delta).map_err(io::Error::other)?)?;
        }
        Ok(())
    }

    pub fn read_recurrent(
        &mut self,
        d: &D,
        config: &Config,
        mut read: impl FnMut(usize) -> io::Result<Vec<f32>>,
    ) -> io::Result<()> {
        let shape = kda::shape(config);
        for (_, state) in
            self.layers.iter_mut().enumerate().filter(|(layer, _)| !config.is_mla(*layer))
        {
            state.delta = Some(d.import_delta(read(shape.heads * shape.state_per_head())?));
        }
        Ok(())
    }

    /// History that forks share counts once.
    pub fn bytes_together(d: &D, config: &Config, sequences: &[&Self]) -> usize {
        // All attention layers share alike, so one tells.
        let layer = (0..config.num_hidden_layers).find(|&layer| config.is_mla(layer));
        let entries = layer.map_or(0, |layer| {
            d.distinct_entries(sequences.iter().map(|sequence| &sequence.layers[layer].entries))
        });
        sequences.len() * footprint::sequence_bytes(config, 0)
            + entries * footprint::position_bytes(config)
    }
}
