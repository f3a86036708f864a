//! Brings the trunk from the drive into memory, packed for the kernels.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::int8_store::Int8Store;
use crate::checkpoint::{Checkpoint, Config, tensors};
use crate::io::{Completion, Extent, Pages, Reader, Request};
use crate::kernels::{Kernels, Matrix, Precision};
use crate::model::{Source, footprint};

/// Pieces of a matrix that are read while an earlier one is packed.
const PIECES_IN_FLIGHT: usize = 4;
const PIECE_BYTES: usize = 8 << 20;

pub struct TrunkLoader<'a> {
    pub checkpoint: &'a Checkpoint,
    pub kernels: Kernels,
    pub spine: Precision,
    pub store: Option<Int8Store<'a>>,
    pub reader: RefCell<&'a mut Reader>,
    pub spare_buffers: RefCell<Vec<Pages>>,
    /// Told the released size of each tensor that is done.
    pub progress: &'a dyn Fn(u64),
}

/// The released size of all that is loaded.
pub fn released_bytes(config: &Config) -> u64 {
    tensors::trunk(config)
        .filter(|tensor| tensor.role != tensors::Role::Streamed)
        .map(|tensor| tensor.bytes() as u64)
        .sum()
}

/// The memory that the loader's own buffers take.
pub fn staging_bytes(config: &Config) -> usize {
    let matrices = tensors::trunk(config)
        .filter(|tensor| footprint::matrix_precision(tensor, Precision::Bf16).is_some());
    let largest = matrices
        .map(|tensor| tensor.bytes().min(2 * tensor.shape[1] * piece_rows(tensor.shape[1])))
        .max();
    PIECES_IN_FLIGHT * Extent::room_for(largest.unwrap_or(0))
}

fn piece_rows(columns: usize) -> usize {
    (PIECE_BYTES / (2 * columns)).max(1).next_multiple_of(Matrix::ROW_MULTIPLE)
}

impl TrunkLoader<'_> {
    fn pack(&self, name: &str, precision: Precision) -> Result<Matrix> {
        let (tensor, place) = self.checkpoint.tensor(name);
        let (rows, columns) = (tensor.shape[0], tensor.shape[1]);
        let mut matrix = Matrix::zeros(precision, rows, columns)?;
        let (mut reader, mut spare) = (self.reader.borrow_mut(), self.spare_buffers.borrow_mut());
        let mut first_rows = (0..rows).step_by(piece_rows(columns));
        loop {
            while reader.in_flight() < PIECES_IN_FLIGHT
                && let Some(first) = first_rows.next()
            {
                let bytes = 2 * columns * piece_rows(columns).min(rows - first);
                let extent = Extent::covering(place.start + (2 * columns * first) as u64, bytes);
                let buffer = spare.pop().filter(|buffer| buffer.len() >= extent.span_bytes());
                let buffer = buffer.map_or_else(|| Pages::new(Extent::room_for(bytes)), Ok)?;
                reader.submit(Request {
                    tag: first,
                    extents: vec![(Arc::clone(place.file), extent)],
                    buffer,
                });
            }
            let Some(Completion { request, outcome }) = reader.wait() else { return Ok(matrix) };
            outcome?;
            let finite = matrix.fill(
                self.kernels,
                request.tag,
                &request.buffer[request.extents[0].1.wanted()],
            );
            ensure!(finite, place.damaged(name, "holds non-finite or absurdly large weights"));
            spare.push(request.buffer);
        }
    }

    fn stored_or_packed(&self, store: &Int8Store, name: &str) -> Result<Matrix> {
        if let Some(matrix) = store.load(name)? {
            return Ok(matrix);
        }
        self.pack(name, Precision::Int8).inspect(|matrix| store.save(name, matrix))
    }
}

impl Source for TrunkLoader<'_> {
    fn matrix(&self, name: &str) -> Result<Matrix> {
        let tensor = self.checkpoint.tensor(name).0;
        let precision = footprint::matrix_precision(tensor, self.spine)
            .expect("the table lists it as a matrix");
        let matrix = match (&self.store, precision) {
            (Some(store), Precision::Int8) => self.stored_or_packed(store, name)?,
            _ => self.pack(name, precision)?,
        };
        (self.progress)(tensor.bytes() as u64);
        Ok(matrix)
    }

    fn floats(&self, name: &str, elements: Option<Range<usize>>) -> Result<Vec<f32>> {
        let tensor = self.checkpoint.tensor(name).0;
        (self.progress)(tensor.bytes() as u64);
        self.checkpoint.read_floats(name, elements.unwrap_or(0..tensor.elements()))
    }

    fn pack_exact(&self, values: &[f32], columns: usize) -> Result<Matrix> {
        let bf16: Vec<u16> = values.iter().map(|value| (value.to_bits() >> 16) as u16).collect();
        let mut matrix = Matrix::zeros(Precision::Bf16, values.len() / columns, columns)?;
        assert!(matrix.fill(self.kernels, 0, bytemuck::cast_slice(&bf16)), "`floats` checked them");
        Ok(matrix)
    }
}
