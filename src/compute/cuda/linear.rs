//! Matrix products. Weights that the card has no room for stay with the CPU, which applies them to a
//! few rows itself; for more, they are copied over for as long as their layer runs.

use std::sync::Arc;

use super::Card;
use super::driver::{Queue, arguments};
use super::memory::Memory;
use super::rows::Rows;
use crate::compute::formats::{BLOCK, Int8Block, PANEL};
use crate::compute::{Accelerator, CardMatrix, Device, Matrix, Precision, Weights, cpu};

/// Activation rows whose terms lie together, and the size of one block of them.
pub const GROUP: usize = 8;
pub const TERM_BLOCK_BYTES: usize = 576;
/// The most products in one launch.
pub const MOST_PRODUCTS: usize = 32;
/// With fewer rows, the exact product's larger tiles would leave most of a card idle.
pub const LEAST_TILED_ROWS: usize = 200;

pub struct LoadedMatrix {
    memory: Memory,
    precision: Precision,
    rows: usize,
    columns: usize,
}

impl LoadedMatrix {
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub(super) fn product(&self, x: &Memory, out: &Rows) -> Product {
        assert_eq!(out.width, self.rows);
        Product {
            weights: self.memory.address,
            x: x.address,
            out: out.row(0),
            rows: out.count,
            outputs: self.rows,
        }
    }
}

/// One product of a launch, as in `source/formats.cuh`.
#[derive(Clone, Copy)]
pub(super) struct Product {
    pub weights: u64,
    pub x: u64,
    pub out: u64,
    pub rows: usize,
    pub outputs: usize,
}

#[derive(Clone, Copy)]
pub(super) enum Operands {
    /// Terms in so many groups.
    Int8 {
        groups: usize,
    },
    Mxfp4 {
        groups: usize,
    },
    Bf16 {
        heads: usize,
    },
    Mxfp4Exact,
}

impl Card {
    /// Waits for the copy, so that the host may reuse `matrix`.
    pub(super) fn load_matrix(&self, matrix: &Matrix) -> LoadedMatrix {
        let precision = matrix.precision();
        let rows = matrix.rows();
        let columns = matrix.columns();
        let memory = Memory::new(&self.driver, matrix.bytes().len());
        memory.start_writing(0, matrix.bytes(), Queue::Compute);
        // Whoever needs a result hears of a failure.
        let _ = self.driver.finish();
        if precision == Precision::Int8 {
            let blocks = memory.bytes / size_of::<Int8Block>();
            self.driver.launch_over("turn_int8", 32 * blocks, arguments![&memory, blocks]);
        }
        LoadedMatrix { memory, precision, rows, columns }
    }

    /// `sources` is the address of a u32 for each place in the `groups`: its row. Zero for rows in
    /// order.
    pub(super) fn quantize(&self, x: &Rows, sources: u64, groups: usize) -> Memory {
        let blocks = x.width / BLOCK;
        let terms = Memory::new(&self.driver, blocks * groups * TERM_BLOCK_BYTES);
        // With few rows, only more threads for each can fill the card.
        let threads = if groups == 1 && blocks > 128 { 1024 } else { 512 };
        let arguments = arguments![&x.memory, sources, x.count, blocks, &terms];
        self.driver.launch("quantize", [groups * GROUP, 1, 1], threads, arguments);
        terms
    }

    pub(super) fn multiply(
        &self,
        queue: Queue,
        products: &[Product],
        columns: usize,
        operands: Operands,
    ) {
        let mut table = [0; 4 * MOST_PRODUCTS];
        for (words, product) in table.as_chunks_mut().0[..products.len()].iter_mut().zip(products) {
            let sizes = product.rows as u64 | (product.outputs as u64) << 32;
            *words = [product.weights, product.x, product.out, sizes];
        }
        let most = |size: fn(&Product) -> usize| products.iter().map(size).max().unwrap_or(0);
        let rows = most(|product| product.rows);
        let panels = most(|product| product.outputs).div_ceil(PANEL);
        // The narrow kernel's rows; and the rows and panels of a thread block of the wide one.
        let integer = [4, 128, 4];
        let float = [8, 64, 1];
        let ([narrow, wide], [most_narrow, tile_rows, tile_panels], last) = match operands {
            Operands::Int8 { groups } => (["int8_narrow", "int8_wide"], integer, groups),
            Operands::Mxfp4 { groups } => (["mxfp4_narrow", "mxfp4_wide"], integer, groups),
            Operands::Bf16 { heads } => (["bf16_narrow", "bf16_wide"], float, heads),
            Operands::Mxfp4Exact => (["mxfp4_exact_narrow", "mxfp4_exact_wide"], float, 1),
        };
        // A thread block's panels must be of one head.
        let suits_tiles = |heads: usize| {
            heads == 1 || products.iter().all(|it| it.outputs.is_multiple_of(heads * 4 * PANEL))
        };
        let (kernel, [x, y]) = if rows <= most_narrow {
            (narrow, [panels, 1])
        } else if rows >= LEAST_TILED_ROWS
            && matches!(operands, Operands::Bf16 { heads } if suits_tiles(heads))
        {
            ("bf16_tiled", [rows.div_ceil(tile_rows), panels.div_ceil(4)])
        } else {
            (wide, [rows.div_ceil(tile_rows), panels.div_ceil(tile_panels)])
        };
        self.driver.launch_in(
            queue,
            kernel,
            [x, y, products.len()],
            256,
            arguments![&table, columns / BLOCK, last],
        );
    }

    /// The matrices are of one precision. Those on the card share a launch.
    pub(super) fn trunk_products<const N: usize>(
        &self,
        all: [&Weights; N],
        x: &Rows,
        heads: usize,
    ) -> [Rows; N] {
        let for_cpu = all.map(|weights| match weights {
            Weights::Host(matrix) if self.cpu_keeps_up() => Some((matrix, self.on_host(x))),
            _ => None,
        });
        let mut products = Vec::new();
        let mut operands = None;
        let mut add = |matrix: &LoadedMatrix| {
            assert_eq!(x.width, heads * matrix.columns);
            let out = self.unset_rows(x.count, matrix.rows);
            let groups = x.count.div_ceil(GROUP);
            let (input, kind) = match matrix.precision {
                Precision::Int8 => {
                    (x.terms.get_or_init(|| self.quantize(x, 0, groups)), Operands::Int8 { groups })
                }
                Precision::Bf16 => (&x.memory, Operands::Bf16 { heads }),
            };
            assert_eq!(operands.get_or_insert((matrix.precision, kind)).0, matrix.precision);
            products.push(matrix.product(input, &out));
            out
        };
        let mut outs: [_; N] = std::array::from_fn(|index| match all[index] {
            Weights::Card(CardMatrix::Cuda(matrix)) => Some(add(matrix)),
            Weights::Host(matrix) => {
                for_cpu[index].is_none().then(|| add(&self.copy_for_layer(matrix)))
            }
        });
        if let Some((_, operands)) = operands {
            self.multiply(Queue::Compute, &products, x.width / heads, operands);
        }
        std::array::from_fn(|index| match for_cpu[index] {
            Some((matrix, x)) => {
                let out = self.cpu.install(|| self.cpu.linear_by_head(matrix, x, heads));
                self.upload(out.values(), matrix.rows())
            }
            None => outs[index].take().expect("the card has done the others"),
        })
    }

    fn copy_for_layer(&self, matrix: &Matrix) -> Arc<LoadedMatrix> {
        let mut layer_copies = self.layer_copies.lock().expect("no holder panics");
        let place = layer_copies.entry(matrix.bytes().as_ptr().addr());
        Arc::clone(place.or_insert_with(|| Arc::new(self.load_matrix(matrix))))
    }

    pub(super) fn on_host<'a>(&self, x: &'a Rows) -> &'a cpu::Rows {
        x.on_host.get_or_init(|| {
            // After a failure, whatever is made of these never leaves the card again.
            let values = self
                .mailbox
                .read(&x.memory, Queue::Compute)
                .unwrap_or_else(|_| vec![0.0; x.values()]);
            self.cpu.install(|| self.cpu.upload(&values, x.width))
        })
    }
}
