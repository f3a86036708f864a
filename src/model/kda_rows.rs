//! The rows that a KDA layer takes for one tile.
//!
//! A KDA state cannot be rewound, so drafts advance a copy of it and keep their inputs. The accepted ones are
//! projected again in the next pass, each just before its sequence's own rows. That takes no further sweep of
//! the weights, and no further visit to the state.

use std::ops::Range;

use super::sequence::Runs;
use crate::compute::{DeltaInputs, Device, RowOf};

/// A tile's rows with the pending ones between them. They are projected a tile's worth at a time.
pub struct KdaRows<'a, D: Device> {
    d: &'a D,
    x: &'a D::Rows,
    /// The projections of `x`, if they were made ahead.
    projected: Option<DeltaInputs<D::Rows>>,
    project: &'a dyn Fn(&D::Rows) -> DeltaInputs<D::Rows>,
    channels: usize,
    /// The inputs that each sequence has pending.
    pending: Vec<D::History>,
    order: Vec<Origin>,
    taken: usize,
    part: Option<Part<D>>,
    /// The outputs of the parts so far, without those of pending rows.
    outputs: Vec<(D::Rows, usize)>,
}

#[derive(Clone, Copy)]
enum Origin {
    Tile(usize),
    Pending { history: usize, position: usize },
}

struct Part<D: Device> {
    /// Its stretch of the order.
    rows: Range<usize>,
    inputs: DeltaInputs<D::Rows>,
    out: D::Rows,
}

impl<'a, D: Device> KdaRows<'a, D> {
    /// Takes the pending inputs out of the runs' states, which keep their count.
    pub fn new(
        d: &'a D,
        x: &'a D::Rows,
        projected: Option<DeltaInputs<D::Rows>>,
        runs: &mut Runs<D>,
        channels: usize,
        project: &'a dyn Fn(&D::Rows) -> DeltaInputs<D::Rows>,
    ) -> Self {
        let mut pending = Vec::new();
        let mut order = Vec::new();
        for run in runs.runs {
            let state = &mut runs.sequences[run.sequence].layers[runs.layer];
            if state.pending > 0 {
                let history = pending.len();
                order.extend(
                    (0..state.pending).map(|position| Origin::Pending { history, position }),
                );
                pending.push(std::mem::take(&mut state.entries));
            }
            order.extend(run.rows.clone().map(Origin::Tile));
        }
        Self {
            d,
            x,
            projected,
            project,
            channels,
            pending,
            order,
            taken: 0,
            part: None,
            outputs: Vec::new(),
        }
    }

    /// Shows `visit` the next `count` rows, in one stretch of a part or in several.
    pub fn take(
        &mut self,
        count: usize,
        mut visit: impl FnMut(&DeltaInputs<D::Rows>, Range<usize>, &mut D::Rows),
    ) {
        let end = self.taken + count;
        while self.taken < end {
            if self.part.as_ref().is_none_or(|part| part.rows.end == self.taken) {
                self.close_part();
                self.part = Some(self.next_part());
            }
            let Part { rows, inputs, out } = self.part.as_mut().expect("it was just opened");
            let reached = end.min(rows.end);
            visit(inputs, self.taken - rows.start..reached - rows.start, out);
            self.taken = reached;
        }
    }

    fn next_part(&mut self) -> Part<D> {
        let rows = self.taken..self.order.len().min(self.taken + self.d.tile_rows());
        let source = |origin: &Origin| match *origin {
            Origin::Tile(row) => RowOf::Tile(self.x, row),
            Origin::Pending { history, position } => {
                RowOf::History(&self.pending[history], position)
            }
        };
        let inputs = if self.pending.is_empty() {
            self.projected.take().unwrap_or_else(|| (self.project)(self.x))
        } else {
            (self.project)(
                &self.d.splice(&Vec::from_iter(self.order[rows.clone()].iter().map(source))),
            )
        };
        Part { inputs, out: self.d.zeros(rows.len(), self.channels), rows }
    }

    fn close_part(&mut self) {
        let Some(Part { rows, out, .. }) = self.part.take() else { return };
        let is_own = |&row: &usize| matches!(self.order[rows.start + row], Origin::Tile(_));
        let own = Vec::from_iter((0..rows.len()).filter(is_own));
        if own.len() == rows.len() {
            self.outputs.push((out, own.len()));
        } else if !own.is_empty() {
            let mut kept = self.outputs_so_far();
            kept.extend(own.iter().map(|&row| (&out, row)));
            self.outputs = vec![(self.d.gather(&kept), kept.len())];
        }
    }

    fn outputs_so_far(&self) -> Vec<(&D::Rows, usize)> {
        let rows = self.outputs.iter().map(|(out, count)| (0..*count).map(move |row| (out, row)));
        rows.flatten().collect()
    }

    /// The outputs of the tile's own rows.
    pub fn finish(mut self) -> D::Rows {
        self.close_part();
        if self.outputs.len() == 1 {
            return self.outputs.remove(0).0;
        }
        self.d.gather(&self.outputs_so_far())
    }
}
