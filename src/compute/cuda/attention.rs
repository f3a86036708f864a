//! Latent attention and its indexer: the tables that the kernels follow, and the waves that they run in.

use std::collections::{HashMap, HashSet};
use std::ops::Range;
use std::ptr;
use std::sync::Arc;

use super::Card;
use super::driver::arguments;
use super::memory::Memory;
use super::rows::Rows;
use super::state::History;
use crate::compute::{IndexQueries, Past, Queries, SPAN};

/// Rows in one launch, and the spans of all of them together.
pub const MOST_ROWS: usize = 128;
pub const MOST_PARTIALS: usize = 1024;
/// The indexer's scores for all of a launch's rows, unless one row has more.
pub const MOST_SCORES: usize = 1 << 24;
/// Spilled entries that are copied to the card at once, unless one sequence has more.
pub const COPIED_BYTES: usize = 64 << 20;

/// What one row attends to, laid out as in `source/attention.cuh`.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C)]
struct PastRow {
    entries: [u32; 2],
    index_keys: [u32; 2],
    positions: u32,
    attended: u32,
}

pub(super) struct Tables {
    rows: Vec<PastRow>,
    pasts: Memory,
    pub segments: Memory,
    /// By the spilled memory that they stand in for.
    _copies: HashMap<*const Memory, Memory>,
}

fn is_same_sequence(a: &Past<History>, b: &Past<History>) -> bool {
    ptr::eq(a.entries, b.entries) && ptr::eq(a.index_keys, b.index_keys)
}

fn spilled<'a>(past: &Past<'a, History>) -> impl Iterator<Item = &'a Arc<Memory>> + use<'a> {
    let segments = past.entries.segments.iter().chain(&past.index_keys.segments);
    segments.map(|segment| &segment.memory).filter(|memory| memory.is_spilled())
}

impl Tables {
    pub fn new(card: &Card, pasts: &[Past<History>], top_k: usize) -> Self {
        // Every head would read spilled entries over the bus again.
        let mut copies = HashMap::new();
        for memory in pasts.chunk_by(is_same_sequence).flat_map(|rows| spilled(&rows[0])) {
            copies.entry(Arc::as_ptr(memory)).or_insert_with(|| memory.on_card());
        }
        let mut segments = Vec::<[u64; 2]>::new();
        let mut listed = HashMap::new();
        let mut list = |history: &History| {
            *listed.entry(ptr::from_ref(history)).or_insert_with(|| {
                let first = segments.len() as u32;
                segments.extend(history.segments.iter().map(|segment| {
                    let memory =
                        copies.get(&Arc::as_ptr(&segment.memory)).unwrap_or(&segment.memory);
                    [segment.positions.start as u64, memory.address]
                }));
                [first, history.segments.len() as u32]
            })
        };
        let rows = Vec::from_iter(pasts.iter().map(|past| PastRow {
            entries: list(past.entries),
            index_keys: list(past.index_keys),
            positions: past.positions as u32,
            attended: past.positions.min(top_k) as u32,
        }));
        let pasts = Memory::holding(&card.driver, &rows);
        let segments = Memory::holding(&card.driver, &segments);
        Self { rows, pasts, segments, _copies: copies }
    }

    pub fn past(&self, row: usize) -> u64 {
        self.pasts.address + (row * size_of::<PastRow>()) as u64
    }

    /// The most positions that any of `rows` has, and attends to.
    fn most(&self, rows: Range<usize>) -> [usize; 2] {
        let positions = self.rows[rows].iter().map(|row| [row.positions, row.attended]);
        positions.max().unwrap_or_default().map(|count| count as usize)
    }
}

impl Card {
    pub(super) fn attend_rows(&self, queries: &Queries<Rows>, pasts: &[Past<History>]) -> Rows {
        let out = self.unset_rows(pasts.len(), queries.latent.width);
        let mut first_row = 0;
        let mut end = 0;
        let mut copied = HashSet::new();
        let mut copied_bytes = 0;
        for rows in pasts.chunk_by(is_same_sequence) {
            let uncopied =
                spilled(&rows[0]).filter(|memory| !copied.contains(&Arc::as_ptr(memory)));
            let more_bytes: usize = uncopied.map(|memory| memory.bytes).sum();
            if more_bytes > 0 && copied_bytes > 0 && copied_bytes + more_bytes > COPIED_BYTES {
                self.attend_from(first_row, queries, &pasts[first_row..end], &out);
                first_row = end;
                copied.clear();
                copied_bytes = 0;
            }
            for memory in spilled(&rows[0]).filter(|memory| copied.insert(Arc::as_ptr(memory))) {
                copied_bytes += memory.bytes;
            }
            end += rows.len();
        }
        self.attend_from(first_row, queries, &pasts[first_row..], &out);
        out
    }

    /// `pasts` belong to the rows of `queries` and `out` from `first_row` on.
    fn attend_from(
        &self,
        first_row: usize,
        queries: &Queries<Rows>,
        pasts: &[Past<History>],
        out: &Rows,
    ) {
        let Queries { heads, latent, shared, scale, ref index } = *queries;
        let tables =
            Tables::new(self, pasts, index.as_ref().map_or(usize::MAX, |index| index.top_k));
        let width = latent.width / heads;
        let [positions, attended] = tables.most(0..pasts.len());
        let step = if attended < positions {
            (MOST_SCORES / positions).clamp(1, MOST_ROWS)
        } else {
            MOST_ROWS
        };
        for first in (0..pasts.len()).step_by(step) {
            let rows = step.min(pasts.len() - first);
            let past = tables.past(first);
            let [positions, attended] = tables.most(first..first + rows);
            let row = first_row + first;
            let index = index.as_ref().filter(|_| attended < positions);
            let chosen =
                index.map(|index| self.choose_positions(index, &tables, first..first + rows, row));
            let chosen = chosen.as_ref().map_or(0, |chosen| chosen.address);
            let spans = attended.div_ceil(SPAN);
            let wave = spans.min(MOST_PARTIALS / rows);
            let [sums, totals, wholes] = [wave * width, wave * 2, 2]
                .map(|each| Memory::floats(&self.driver, rows * heads * each));
            let of_latent = latent.row(row);
            let of_shared = shared.row(row);
            let rest = shared.width / heads;
            for span in (0..spans).step_by(wave) {
                let arguments = arguments![
                    past,
                    &tables.segments,
                    chosen,
                    attended,
                    of_latent,
                    of_shared,
                    heads,
                    width,
                    rest,
                    scale,
                    span,
                    &sums,
                    &totals
                ];
                self.driver.launch("sum_spans", [heads.div_ceil(32), wave, rows], 128, arguments);
                let arguments =
                    arguments![past, span, wave, &sums, &totals, width, out.row(row), &wholes];
                self.driver.launch("merge_spans", [heads, rows, 1], 128, arguments);
            }
        }
    }

    /// `top_k` u32 for each of the tables' `rows`, filled for those that have more positions. Their
    /// queries start at `query_row`.
    fn choose_positions(
        &self,
        index: &IndexQueries<&Rows>,
        tables: &Tables,
        rows: Range<usize>,
        query_row: usize,
    ) -> Memory {
        let IndexQueries { queries, head_weights, top_k } = *index;
        let [positions, _] = tables.most(rows.clone());
        let heads = head_weights.width;
        let [keys, chosen] =
            [positions, top_k].map(|each| Memory::floats(&self.driver, rows.len() * each));
        let past = tables.past(rows.start);
        let of_queries = queries.row(query_row);
        let of_weights = head_weights.row(query_row);
        let arguments = arguments![
            past,
            &tables.segments,
            of_queries,
            of_weights,
            heads,
            queries.width / heads,
            &keys,
            positions
        ];
        self.driver.launch(
            "score_positions",
            [positions.div_ceil(SPAN), rows.len(), 1],
            128,
            arguments,
        );
        let arguments = arguments![past, &keys, positions, &chosen, top_k];
        self.driver.launch("choose_positions", [rows.len(), 1, 1], 256, arguments);
        chosen
    }
}
