//! Planning a lane's next pass: how wide it is, which rows it carries, and where their states come from.

use std::sync::Arc;

use super::admission::DECENT_PASS;
use super::budget::Reserve;
use super::lanes::Lane;
use super::orders::{PassPlan, Source, Span};
use super::pace::WIDEST_BULK;
use super::passes::{Pass, Purpose};
use super::prefix_cache::Ids;
use super::stream::{Class, InFlight, Stream, Text, Work};
use super::{Scheduler, Sharing};
use crate::plan::layout::{self, Line, common_prefix, lay_out};
use crate::plan::memory::{MemoryPlan, largest};

/// States that one pass may leave on its way: as many as make up this size, within these bounds.
const CUT_BYTES: usize = 2 << 30;
const LEAST_CUTS: usize = 4;
const MOST_CUTS: usize = 32;

/// The limits of one pass.
struct Room {
    rows: usize,
    cuts: usize,
}

/// A span of the layout, whose line is a place among the active streams.
type LaidOut = layout::Span;

impl Scheduler {
    /// `None` if the pass has to wait until a state is written.
    pub(super) fn plan_pass(&mut self, memory: &MemoryPlan, lane: Lane) -> Option<Arc<PassPlan>> {
        loop {
            let is_ready =
                |&place: &usize| self.active[place].lane == lane && self.active[place].is_ready();
            let places = Vec::from_iter((0..self.active.len()).filter(is_ready));
            let lines = Vec::from_iter(places.iter().map(|&place| self.line(&self.active[place])));
            let room = self.room(memory, lane, &places, &lines);
            let spans = self.lay_out(&places, lines, &room);
            let texts = self.choose_texts(&spans, room.rows);
            let plan = self.commit(memory, lane, &spans, texts);
            if self.shrink_cache(memory) {
                self.draft_hold.count_pass();
                return Some(plan);
            }
            self.undo_pass(lane);
            if self.cache.is_writing() {
                return None;
            }
            // Not even the states that it starts from have room, so the oldest is read or made again.
            let sources = self.sources();
            if !self.cache.evict(&mut self.states, &sources) {
                return None;
            }
        }
    }

    fn line<'a>(&self, stream: &'a Stream) -> Line<'a> {
        let ids = &stream.ids[..];
        let save_points = if self.cache.is_on() { self.save_points(stream) } else { Vec::new() };
        if stream.state.is_some() {
            return Line { ids, start: stream.processed, may_skip: 0, save_points };
        }
        let skippable = stream.skippable();
        let may_skip = skippable.len().min(ids.len().saturating_sub(1));
        Line { ids, start: self.cache.deepest(skippable), may_skip, save_points }
    }

    /// Where a later prompt may want to start from, the most valuable first.
    fn save_points(&self, stream: &Stream) -> Vec<usize> {
        if stream.class == Class::Bulk {
            let next = self
                .waiting_bulk
                .front()
                .filter(|_| stream.choice().is_none() || stream.is_in_prompt());
            return Vec::from_iter(next.map(|next| common_prefix(stream.skippable(), &next.ids)));
        }
        let Some(choice) = stream.choice().filter(|_| stream.is_in_prompt()) else {
            return Vec::new();
        };
        // One short of the end, since the same prompt again needs the last row's logits.
        let mut points = [&[stream.ids.len() - 1][..], &choice.boundaries].concat();
        points.insert(points.len().min(3), self.cache.parting(stream.skippable()));
        points
    }

    /// The most rows that are worth a pass's time, if memory allows them.
    pub(super) fn width(
        &self,
        memory: &MemoryPlan,
        lane: Lane,
        scores: bool,
        wanted_rows: usize,
    ) -> usize {
        let usual = memory.usual_width();
        let asked_for = self.settings.most_rows;
        let width = match (scores, asked_for) {
            (false, usize::MAX) if lane == Lane::Bulk => self.pace.grown_rows(usual),
            (false, _) => usual.min(asked_for),
            (true, usize::MAX) => {
                let width = self.pace.grown_rows(usual);
                // A last pass of a few rows would read nearly as much as a full one.
                if wanted_rows < width + width / 2 { wanted_rows } else { width }
            }
            (true, _) => asked_for.min(WIDEST_BULK),
        };
        let has_time_limit = lane == Lane::Bulk && asked_for == usize::MAX;
        let safe = if has_time_limit { self.pace.safe_rows() } else { usize::MAX };
        let responsive = match self.settings.sharing {
            Sharing::Alone => usize::MAX,
            Sharing::Shared => self.pace.responsive_rows(memory.layers()).unwrap_or(usual / 4),
        };
        width.min(safe).min(responsive)
    }

    fn room(&self, memory: &MemoryPlan, lane: Lane, places: &[usize], lines: &[Line]) -> Room {
        let streams = || places.iter().map(|&place| &self.active[place]);
        let least_rows: usize = streams().map(Stream::least_rows).sum();
        let text_rows: usize = streams().map(Stream::text_rows).sum();
        let wanted_rows = text_rows + lines.iter().map(Line::waiting_rows).sum::<usize>();
        let is_decoding = |stream: &Stream| stream.state.is_some() && stream.unprocessed() == 1;
        if text_rows == 0 && streams().all(is_decoding) {
            return Room { rows: least_rows, cuts: 0 };
        }

        let is_copied =
            |line: &Line| line.may_skip > 0 && self.cache.find(&line.ids[..line.start]).is_some();
        let source_bytes = usize::from(lines.iter().any(is_copied)) * memory.state_bytes;
        let all = self.needed(memory).with(source_bytes);
        let job = self.needed_by(memory, Class::Bulk).with(source_bytes);
        let least_by_lane = self.least_rows(self.active.iter());
        let reserve = (self.settings.sharing == Sharing::Shared).then(|| Reserve::new(memory));
        let decent_rows = wanted_rows.min(DECENT_PASS).max(least_rows);
        let allows = |states: usize, rows: usize| {
            let text_bytes = if text_rows > 0 { memory.scoring_bytes(rows) } else { 0 };
            let bytes = states * memory.state_bytes + text_bytes;
            let mut by_lane = least_by_lane;
            by_lane[lane] = rows;
            let all_rows = memory.rows_together(by_lane.as_slice());
            // A decent pass with a cut or two goes before the reserve.
            let is_modest = rows <= decent_rows && states <= 2;
            let spares_people = |reserve: &Reserve| match lane {
                Lane::Bulk => reserve.is_fast_beside(memory, job.with(bytes), rows),
                _ => reserve.fits_beside(memory, all.with(bytes), all_rows),
            };
            memory.fits(all.with(bytes), all_rows)
                && (is_modest || reserve.as_ref().is_none_or(spares_people))
        };

        // Cuts take at most half of what is spare, and leave room for a checkpoint.
        let wanted_cuts = (CUT_BYTES / memory.state_bytes.max(1)).clamp(LEAST_CUTS, MOST_CUTS);
        let cuts = largest(2 * wanted_cuts, |states| allows(states, decent_rows)) / 2;
        let width = self.width(memory, lane, text_rows > 0, wanted_rows);
        let rows = largest(width, |rows| allows(cuts + cuts.min(1), rows));
        Room { rows: rows.max(least_rows), cuts }
    }

    /// A stream that has only texts left gets an empty span, for them to fork from.
    fn lay_out(&self, places: &[usize], lines: Vec<Line>, room: &Room) -> Vec<LaidOut> {
        let mut empty_spans = Vec::new();
        let mut line_places = Vec::new();
        let mut other_lines = Vec::new();
        for (&place, line) in places.iter().zip(lines) {
            if line.waiting_rows() == 0 {
                empty_spans.push(LaidOut {
                    line: place,
                    rows: line.start..line.start,
                    parent: None,
                });
            } else {
                line_places.push(place);
                other_lines.push(line);
            }
        }
        // Texts that are ready get up to half of a pass that others could fill.
        let scoring = || empty_spans.iter().map(|span| &self.active[span.line]);
        let text_rows: usize = scoring().map(Stream::text_rows).sum();
        let longest_text = scoring().map(|stream| stream.least_rows() - 1).max().unwrap_or(0);
        let rows_for_texts = text_rows.min(room.rows / 2).max(longest_text);
        let rows = (room.rows - rows_for_texts).max(other_lines.len());

        let mut spans = lay_out(&other_lines, rows, room.cuts);
        for span in &mut spans {
            span.line = line_places[span.line];
        }
        spans.extend(empty_spans);
        spans
    }

    /// Fills the rest of the pass with texts, those of the oldest task first.
    fn choose_texts(&self, spans: &[LaidOut], most_rows: usize) -> Vec<(usize, Text)> {
        let mut left = most_rows.saturating_sub(spans.iter().map(|span| span.rows.len()).sum());
        let mut queues = Vec::new();
        for (index, span) in spans.iter().enumerate() {
            let stream = &self.active[span.line];
            if let Work::Score { texts, .. } = &stream.work
                && span.rows.end == stream.ids.len()
            {
                queues.push((index, texts.iter().peekable()));
            }
        }
        let mut chosen = Vec::new();
        loop {
            let fronts = queues.iter_mut().filter_map(|queue| Some((queue.1.peek()?.task, queue)));
            let Some((_, (span, texts))) = fronts.min_by_key(|(task, _)| *task) else { break };
            let Some(text) = texts.next().filter(|text| text.rows <= left) else { break };
            left -= text.rows;
            chosen.push((*span, text.clone()));
        }
        // A stream's texts are neighbours, so that the pass holds few of their states at once.
        chosen.sort_by_key(|(span, _)| *span);
        chosen
    }

    /// Names the states that the pass will leave, and puts its streams in flight.
    fn commit(
        &mut self,
        memory: &MemoryPlan,
        lane: Lane,
        layout: &[LaidOut],
        texts: Vec<(usize, Text)>,
    ) -> Arc<PassPlan> {
        let mut spans = Vec::<Span>::new();
        for laid_out in layout {
            let source = self.source(laid_out);
            let state = match source {
                Source::Own(state) => state,
                Source::Memory(cached, _) => self.states.create(Some(cached)),
                Source::ForkOf(parent) => self.states.create(Some(spans[parent].state)),
                Source::Empty | Source::Disk(_) => self.states.create(None),
            };
            let restored = if matches!(source, Source::Disk(_)) { laid_out.rows.start } else { 0 };
            self.states.extend(state, restored + laid_out.rows.len());

            let stream = &mut self.active[laid_out.line];
            match &mut stream.in_flight {
                Some(in_flight) => in_flight.cuts.extend(stream.state),
                None => {
                    let source =
                        if let Source::Memory(cached, _) = source { Some(cached) } else { None };
                    stream.in_flight = Some(InFlight {
                        first_position: laid_out.rows.start,
                        source,
                        ..InFlight::default()
                    });
                }
            }
            stream.state = Some(state);
            stream.processed = laid_out.rows.end;
            let ids = stream.ids[laid_out.rows.clone()].to_vec();
            spans.push(Span {
                stream: stream.id,
                tasks: stream.tasks(),
                rows: laid_out.rows.clone(),
                ids,
                source,
                state,
            });
        }
        let text_rows: usize = texts.iter().map(|(_, text)| text.rows).sum();
        let rows = text_rows + spans.iter().map(|span| span.rows.len()).sum::<usize>();
        if let Some(&(span, _)) = texts.first() {
            self.hold_for(layout[span].line, memory.scoring_bytes(text_rows));
        }
        let plan = Arc::new(PassPlan { lane, spans, texts, rows });
        self.passes[lane] = Some(Pass::new(Arc::clone(&plan)));
        self.plan_copies(memory, lane);
        plan
    }

    fn source(&mut self, laid_out: &LaidOut) -> Source {
        let stream = &self.active[laid_out.line];
        let before = &stream.ids[..laid_out.rows.start];
        match (laid_out.parent, stream.state) {
            (Some(parent), _) => Source::ForkOf(parent),
            (None, Some(state)) => Source::Own(state),
            (None, None) if before.is_empty() => Source::Empty,
            (None, None) => match self.cache.mark_used(before) {
                Some(cached) => Source::Memory(cached.state, Arc::clone(&cached.ids)),
                None => Source::Disk(Ids::from(before)),
            },
        }
    }

    /// Which streams have their state copied when the pass ends, as far as memory allows.
    fn plan_copies(&mut self, memory: &MemoryPlan, lane: Lane) {
        for place in 0..self.active.len() {
            let stream = &self.active[place];
            let is_inside = stream.lane == lane && stream.in_flight.is_some();
            let Some(purpose) = is_inside.then(|| self.purpose_of_copy(stream)).flatten() else {
                continue;
            };
            let rows = memory.rows_together(self.least_rows(self.active.iter()).as_slice());
            if memory.fits(self.needed(memory).with(memory.state_bytes), rows) {
                let id = stream.id;
                self.hold_for(place, memory.state_bytes);
                self.pass_mut(lane).copies.push((id, purpose));
            }
        }
    }

    fn purpose_of_copy(&self, stream: &Stream) -> Option<Purpose> {
        let prompt_length = stream.choice().map_or(stream.ids.len(), |choice| choice.prompt_length);
        if !self.cache.is_on() || stream.processed >= prompt_length {
            return None;
        }
        let is_cached = || self.cache.deepest(&stream.ids[..stream.processed]) == stream.processed;
        if self.save_points(stream).contains(&stream.processed) && !is_cached() {
            return Some(Purpose::SavePoint);
        }
        let is_midway = stream.processed + 1 < prompt_length;
        let is_worth_writing = self.cache.is_worth_writing(stream.processed, stream.class);
        (is_midway && is_worth_writing).then_some(Purpose::Checkpoint)
    }
}
