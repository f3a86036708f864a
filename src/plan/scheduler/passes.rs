//! Passes in flight: what becomes of one that ends, fails, or is left by all of its streams.

use std::sync::Arc;

use super::Scheduler;
use super::lanes::Lane;
use super::orders::{Order, PassPlan, Progress, Source};
use super::pace::Timing;
use super::stream::{Class, Stream, StreamId, Work};

/// A layer that has failed this often in a row is not tried again.
const MOST_FAILURES: usize = 2;
/// A task with more choices decodes in a wide lane, or everyone's token would take as long as all of its.
const FEW_CHOICES: usize = 4;

pub enum Purpose {
    /// The pass happens to end where a later prompt may want to start.
    SavePoint,
    /// A prompt of many passes takes hours, which a crash should not cost.
    Checkpoint,
}

pub struct Pass {
    pub plan: Arc<PassPlan>,
    /// Until then, its streams' states are untouched.
    pub has_begun: bool,
    pub drafts: usize,
    /// The streams of whose state a copy is saved when the pass ends.
    pub copies: Vec<(StreamId, Purpose)>,
    /// Failed tries of the current layer. A failed pass is retried only when a task still needs it.
    failures: usize,
    /// Of its layers so far.
    timing: Timing,
}

impl Pass {
    pub fn new(plan: Arc<PassPlan>) -> Self {
        Self {
            plan,
            has_begun: false,
            drafts: 0,
            copies: Vec::new(),
            failures: 0,
            timing: Timing::default(),
        }
    }
}

impl Scheduler {
    pub(super) fn pass(&self, lane: Lane) -> &Pass {
        self.passes[lane].as_ref().expect("the lane has a pass")
    }

    pub(super) fn pass_mut(&mut self, lane: Lane) -> &mut Pass {
        self.passes[lane].as_mut().expect("the lane has a pass")
    }

    /// The lane has worked on a picture, restored a state or begun its pass.
    pub fn record_preparation(&mut self, lane: Lane, timing: Timing) {
        self.shares.charge(lane, timing.elapsed);
    }

    /// The lane's pass has taken its streams' own states, and copied the others.
    pub fn record_begin(&mut self, lane: Lane) {
        self.pass_mut(lane).has_begun = true;
        for stream in self.active.iter_mut().filter(|stream| stream.lane == lane) {
            let Some(in_flight) = &mut stream.in_flight else { continue };
            in_flight.source = None;
            stream.embedded = stream.processed;
        }
    }

    pub fn record_layer(&mut self, lane: Lane, timing: Timing) {
        self.shares.charge(lane, timing.elapsed);
        let pass = self.pass_mut(lane);
        pass.timing += timing;
        pass.failures = 0;
    }

    /// A layer has failed and left the pass as it was. The engine cancels the tasks that were in it.
    pub fn record_failed_layer(&mut self, lane: Lane) {
        self.pass_mut(lane).failures += 1;
        self.is_stale = true;
    }

    /// The state on disk that a span was to start from is of no use, so the pass is planned again.
    pub fn record_unreadable(&mut self, lane: Lane, ids: &[u32]) {
        self.cache.forget_on_disk(ids);
        self.drop_pass(lane);
    }

    /// Streams that are not over get back the states that they had, or, once it has begun, start again.
    pub fn drop_pass(&mut self, lane: Lane) {
        self.undo_pass(lane);
        self.cache.orders.push(Order::DropPass(lane));
        self.is_stale = true;
    }

    pub(super) fn undo_pass(&mut self, lane: Lane) {
        let Pass { plan, has_begun, .. } = self.passes[lane].take().expect("the lane has a pass");
        for spans in plan.by_stream() {
            let place = self.place_of(spans[0].stream);
            let stream = &mut self.active[place];
            stream.in_flight = None;
            stream.state = None;
            stream.rewind();
            if has_begun {
                stream.kept_drafts = 0;
            }
            for span in spans {
                if span.source == Source::Own(span.state) && !has_begun {
                    self.states.shorten(span.state, span.rows.len());
                    stream.state = Some(span.state);
                    stream.processed = span.rows.start;
                } else {
                    self.states.remove(span.state);
                }
            }
        }
    }

    /// The pass has ended, and the engine holds the states that its spans name.
    pub fn record_end(&mut self, lane: Lane, progress: &[Progress]) {
        let pass = self.passes[lane].take().expect("the lane has a pass");
        self.pace.learn(pass.plan.rows + pass.drafts, pass.timing);
        if lane == Lane::Bulk {
            self.cache.erase_spent_checkpoints();
        }
        for spans in pass.plan.by_stream() {
            let place = self.place_of(spans[0].stream);
            let stream = &mut self.active[place];
            stream.kept_drafts = stream.in_flight.take().map_or(0, |in_flight| in_flight.drafts);
            let (last, cuts) = spans.split_last().expect("a stream has a span");
            for cut in cuts {
                let ids = &stream.ids[..cut.rows.end];
                self.cache.keep(&mut self.states, cut.state, ids, stream.origin());
            }
            let copy = pass.copies.iter().find(|(id, _)| *id == stream.id && !stream.is_over);
            let ids = &stream.ids[..last.rows.end];
            match copy.map(|(_, purpose)| purpose) {
                Some(Purpose::SavePoint) => {
                    self.cache.keep_copy(&mut self.states, last.state, ids, stream.origin());
                }
                Some(Purpose::Checkpoint) => {
                    self.cache.checkpoint(&mut self.states, last.state, ids, stream.origin());
                }
                None => {}
            }
        }
        for progress in progress {
            self.record_progress(progress);
        }
        for (span, text) in &pass.plan.texts {
            let place = self.place_of(pass.plan.spans[*span].stream);
            let stream = &mut self.active[place];
            if let Work::Score { texts, .. } = &mut stream.work {
                texts.pop_front_if(|front| front == text);
                stream.is_over |= texts.is_empty();
            }
        }
        self.retire();
        self.is_stale = true;
    }

    fn record_progress(&mut self, progress: &Progress) {
        let place = self.place_of(progress.stream);
        let stream = &mut self.active[place];
        stream.ids.extend_from_slice(&progress.ids[stream.ids.len()..]);
        stream.processed += progress.accepted_drafts;
        stream.is_over |= progress.is_over;
        if progress.accepted_drafts == 0 {
            stream.kept_drafts = 0;
        }
        self.states.extend(stream.state.expect("it was in the pass"), progress.accepted_drafts);
        if let Work::Generate { choice, .. } = &mut stream.work {
            choice.first_needed = progress.first_needed;
        }
    }

    /// Streams that are over leave. A conversation's state is saved, and so is a scored prefix's.
    pub(super) fn retire(&mut self) {
        let has_left = |stream: &mut Stream| stream.is_over && stream.in_flight.is_none();
        for stream in self.active.extract_if(.., has_left) {
            let may_come_again = match stream.work {
                Work::Generate { is_first, .. } => is_first && stream.class == Class::Interactive,
                Work::Score { is_shared, .. } => is_shared,
            };
            match stream.state {
                Some(state) if may_come_again => {
                    let ids = &stream.ids[..stream.processed];
                    self.cache.keep(&mut self.states, state, ids, stream.origin());
                }
                Some(state) => self.cache.free(&mut self.states, state),
                None => {}
            }
            if stream.class == Class::Bulk && !stream.was_cancelled && !may_come_again {
                self.cache.spend_checkpoints(stream.id);
            } else {
                self.cache.orphan_checkpoints(stream.id);
            }
        }
    }

    pub(super) fn is_abandoned(&self, lane: Lane) -> bool {
        let is_inside = |stream: &&Stream| stream.lane == lane && stream.in_flight.is_some();
        self.passes[lane].is_some()
            && self.active.iter().filter(is_inside).all(|stream| stream.is_over)
    }

    /// Whether its pass has failed, and nobody waits for another try.
    pub(super) fn is_stalled(&self, lane: Lane) -> bool {
        self.passes[lane].as_ref().is_some_and(|pass| pass.failures > 0) && !self.is_awaited(lane)
    }

    /// The interactive streams that have no state yet.
    fn newcomers(&self) -> impl Iterator<Item = &Stream> {
        let is_new = |stream: &&Stream| stream.state.is_none() && stream.is_ready();
        let active = self.active.iter().filter(|stream| stream.class == Class::Interactive);
        active.filter(is_new).chain(&self.waiting_interactive)
    }

    fn is_awaited(&self, lane: Lane) -> bool {
        self.newcomers().any(|stream| self.serves(lane, stream))
    }

    /// Whether the lane's pass will leave a state that `stream` had better start from.
    fn serves(&self, lane: Lane, stream: &Stream) -> bool {
        let is_usable = |pass: &&Pass| self.cache.is_on() && pass.failures < MOST_FAILURES;
        let Some(pass) = self.passes[lane].as_ref().filter(is_usable) else { return false };
        pass.plan.by_stream().any(|spans| {
            let owner = &self.active[self.place_of(spans[0].stream)];
            let rows = spans[0].rows.start..spans[spans.len() - 1].rows.end;
            spans.iter().any(|span| {
                let is_saved = span.rows.end < rows.end || owner.is_over;
                // Not for a mere beginning that every prompt has.
                let is_most = 2 * (rows.end - span.rows.end) <= rows.len();
                is_saved
                    && is_most
                    && stream.skippable().starts_with(&owner.ids[..span.rows.end])
                    && span.rows.end > self.cache.deepest(stream.skippable())
            })
        })
    }

    /// A stream that a pass in flight serves waits in that pass's lane.
    pub(super) fn lane_for(&self, stream: &Stream) -> Lane {
        if stream.class == Class::Bulk {
            return Lane::Bulk;
        }
        let own_rows = stream.unprocessed() + stream.text_rows();
        let is_one_of_many = stream.choice().is_some_and(|own| own.choices > FEW_CHOICES);
        let lane_of = |rows| match Lane::for_interactive(rows) {
            Lane::Decode if is_one_of_many => Lane::Medium,
            lane => lane,
        };
        if stream.state.is_some() {
            return lane_of(own_rows);
        }
        let own_lane = lane_of(own_rows - self.cache.deepest(stream.skippable()));
        let mut no_wider = Lane::ALL.into_iter().filter(|&lane| lane <= own_lane);
        no_wider.find(|&lane| self.serves(lane, stream)).unwrap_or(own_lane)
    }

    /// A pass that nobody waits for is finished anyway, since its prompt may come again.
    pub(super) fn is_useless(&self, lane: Lane) -> bool {
        if !self.is_abandoned(lane) {
            return false;
        }
        let pass = self.pass(lane);
        if lane == Lane::Bulk || !pass.has_begun || !self.cache.is_on() {
            return true;
        }
        let is_in_the_way = if pass.failures > 0 {
            let needs_lane = |stream: &Stream| stream.lane == lane && stream.is_ready();
            self.newcomers().next().is_some() || self.active.iter().any(needs_lane)
        } else {
            // A pass of single rows is quickly finished, and leaves its conversations' states.
            lane != Lane::Decode && self.newcomers().any(Stream::supersedes)
        };
        is_in_the_way && !self.is_awaited(lane)
    }
}
