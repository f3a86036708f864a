//! One request on the caller's thread, from its prompt to its last token.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::Result;

use super::{Drafts, Engine, Event, Output, Reply, Request, Totals, Waits};

/// A reply so far, with what it has cost.
pub struct Run {
    pub reply: Reply,
    pub totals: Totals,
    pub prefill_reads: u64,
    /// Zero unless the whole prompt was processed.
    pub prefill_time: Duration,
    pub decode_time: Duration,
    /// That of the pass that gave the newest token.
    pub step_time: Duration,
    /// What that pass checked...
    pub step_drafts: Drafts,
    /// ...and how many of its tokens are still to come.
    pub tokens_to_come: usize,
}

impl Engine {
    /// `report` sees each event after it has been added to the run. `interrupt` is looked at between
    /// layers.
    pub fn generate(
        &mut self,
        request: Request,
        interrupt: &AtomicBool,
        mut report: impl FnMut(&Event, &Run) -> Result<()>,
    ) -> Result<Run> {
        let (reply, zero) = (Reply::new(1 + request.more_choices), Duration::ZERO);
        let mut run = Run {
            reply,
            totals: Totals::default(),
            prefill_reads: 0,
            prefill_time: zero,
            decode_time: zero,
            step_time: zero,
            step_drafts: Drafts::default(),
            tokens_to_come: 0,
        };
        let (before, mut step_started) = (self.totals(), Instant::now());
        let id = self.submit(Request { supersedes: true, ..request })?;
        let mut checked = None;
        while !run.reply.is_complete() {
            let is_interrupted = interrupt.load(Ordering::Relaxed);
            let events = if is_interrupted {
                self.cancel(id)
            } else {
                self.step().into_iter().map(|(_, event)| event).collect()
            };
            for event in events {
                if let Event::Checked(drafts) = event {
                    checked = Some(drafts);
                } else if let (Event::Output(_), 1..) = (&event, run.tokens_to_come) {
                    run.tokens_to_come -= 1;
                } else if let Event::Output(Output { choice: 0, .. }) = event {
                    run.step_drafts = checked.take().unwrap_or_default();
                    run.tokens_to_come = run.step_drafts.accepted;
                    run.totals = self.totals().since(&before);
                    run.step_time = std::mem::replace(&mut step_started, Instant::now()).elapsed();
                    match run.reply.answers[0].tokens.len() {
                        _ if is_interrupted => {}
                        0 => {
                            (run.prefill_time, run.prefill_reads) =
                                (run.step_time, run.totals.experts.reads)
                        }
                        _ => run.decode_time += run.step_time,
                    }
                }
                run.reply
                    .record(&event)
                    .and_then(|()| report(&event, &run))
                    .inspect_err(|_| drop(self.cancel(id)))?;
            }
        }
        Ok(run)
    }
}

impl Totals {
    pub fn since(&self, earlier: &Self) -> Self {
        Self {
            passes: self.passes - earlier.passes,
            rows: self.rows - earlier.rows,
            checks: self.checks - earlier.checks,
            drafts: Drafts {
                proposed: self.drafts.proposed - earlier.drafts.proposed,
                accepted: self.drafts.accepted - earlier.drafts.accepted,
            },
            experts: self.experts - earlier.experts,
            trunk_bytes: self.trunk_bytes - earlier.trunk_bytes,
            waits: Waits {
                drives: self.waits.drives - earlier.waits.drives,
                bus: self.waits.bus - earlier.waits.bus,
            },
        }
    }
}
