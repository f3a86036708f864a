//! A stream as the scheduler sees it: ids to process, and no tensor.

use std::collections::VecDeque;

use super::lanes::Lane;
use super::prefix_cache::Origin;
use super::states::StateId;
use crate::plan::load::PictureLoad;

pub type TaskId = u64;
pub type StreamId = u64;
/// When memory runs out, the highest is preempted: a job's before an extra choice, and then the newest.
pub type Rank = (Class, bool, StreamId);

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// A person waits for it.
    #[default]
    Interactive,
    /// Part of a job, whose aim is tokens a second in all.
    Bulk,
}

/// One choice of a task that generates.
#[derive(Clone, Default)]
pub struct Choice {
    /// The prompt's keys, and whatever is already known of the reply.
    pub ids: Vec<u32>,
    pub prompt_length: usize,
    /// The first position whose logits are needed. It cannot start from a state beyond that.
    pub first_needed: usize,
    /// The most ids that it will ever process.
    pub most_positions: usize,
    /// Where the next prompt may part from this one, the likeliest first.
    pub boundaries: Vec<usize>,
    /// What its results take until the task is over.
    pub result_bytes: usize,
    /// How many choices its task has.
    pub choices: usize,
    pub pictures: Vec<PictureLoad>,
}

impl Choice {
    /// One of so many `choices` that each add up to `new_tokens` to `prompt`, and need none of its scores.
    pub fn plain(prompt: &[u32], new_tokens: usize, choices: usize) -> Self {
        Self {
            ids: prompt.to_vec(),
            prompt_length: prompt.len(),
            first_needed: prompt.len() - 1,
            most_positions: prompt.len() + new_tokens - 1,
            choices,
            ..Self::default()
        }
    }
}

/// A text to be scored after its stream's ids.
#[derive(Clone, Debug, PartialEq)]
pub struct Text {
    pub task: TaskId,
    /// Its place among the task's texts.
    pub index: usize,
    /// Its first ids that are part of the stream's own.
    pub skipped: usize,
    /// Its other ids, and the rows of the labels.
    pub rows: usize,
}

pub enum Work {
    Generate {
        choice: Choice,
        is_first: bool,
        supersedes: bool,
    },
    /// Tasks with one prefix share a stream, so that a pass can take texts of several.
    /// A long text has a stream of its own.
    Score {
        texts: VecDeque<Text>,
        longest: usize,
        is_shared: bool,
    },
}

pub struct Stream {
    pub id: StreamId,
    pub task: TaskId,
    pub class: Class,
    pub ids: Vec<u32>,
    pub work: Work,
    /// Absent until its first pass is planned, and after it has been preempted.
    pub state: Option<StateId>,
    /// The ids that its state has processed, or will have at the end of the pass in flight.
    pub processed: usize,
    /// The drafts of its last pass, if it has accepted any. Their inputs are kept until its next.
    pub kept_drafts: usize,
    /// The pictures that start before this position have been through the tower.
    pub embedded: usize,
    pub lane: Lane,
    /// Present while it is in a pass.
    pub in_flight: Option<InFlight>,
    /// Nothing more is reported. It only waits to leave its pass.
    pub is_over: bool,
    pub was_cancelled: bool,
}

/// What a pass in flight holds for a stream, besides the stream's own state.
#[derive(Default)]
pub struct InFlight {
    pub first_position: usize,
    /// The states that it leaves on its way.
    pub cuts: Vec<StateId>,
    /// The cached state that it starts from, until that has been copied.
    pub source: Option<StateId>,
    /// A checkpoint's copy, or scored texts.
    pub other_bytes: usize,
    pub drafts: usize,
}

impl Stream {
    /// Its state is gone, so its pictures' embeddings are needed again too.
    pub fn rewind(&mut self) {
        self.processed = 0;
        self.embedded = 0;
    }

    pub fn new(id: StreamId, task: TaskId, class: Class, ids: Vec<u32>, work: Work) -> Self {
        Self {
            id,
            task,
            class,
            ids,
            work,
            state: None,
            processed: 0,
            kept_drafts: 0,
            embedded: 0,
            lane: Lane::Bulk,
            in_flight: None,
            is_over: false,
            was_cancelled: false,
        }
    }

    pub fn origin(&self) -> Origin {
        Origin { stream: self.id, class: self.class }
    }

    pub fn tasks(&self) -> Vec<TaskId> {
        let Work::Score { texts, .. } = &self.work else { return vec![self.task] };
        let mut tasks = Vec::from_iter(texts.iter().map(|text| text.task));
        tasks.dedup();
        tasks
    }

    /// Whether it could join a pass now.
    pub fn is_ready(&self) -> bool {
        self.in_flight.is_none() && !self.is_over
    }

    pub fn choice(&self) -> Option<&Choice> {
        match &self.work {
            Work::Generate { choice, .. } => Some(choice),
            Work::Score { .. } => None,
        }
    }

    /// The ids for which a state may stand in.
    pub fn skippable(&self) -> &[u32] {
        &self.ids[..self.choice().map_or(self.ids.len(), |choice| choice.first_needed)]
    }

    pub fn is_in_prompt(&self) -> bool {
        self.choice().is_some_and(|choice| choice.prompt_length == self.ids.len())
    }

    pub fn is_extra_choice(&self) -> bool {
        matches!(self.work, Work::Generate { is_first: false, .. })
    }

    pub fn supersedes(&self) -> bool {
        matches!(self.work, Work::Generate { supersedes: true, .. })
    }

    pub fn unprocessed(&self) -> usize {
        self.ids.len() - self.processed
    }

    /// The pictures whose rows have not all been through a pass.
    pub fn pictures_ahead(&self) -> &[PictureLoad] {
        let pictures = self.choice().map_or(&[][..], |choice| &choice.pictures);
        let done = self.in_flight.as_ref().map_or(self.processed, |own| own.first_position);
        &pictures[pictures.partition_point(|picture| picture.rows.end <= done)..]
    }

    pub fn text_rows(&self) -> usize {
        match &self.work {
            Work::Generate { .. } => 0,
            Work::Score { texts, .. } => texts.iter().map(|text| text.rows).sum(),
        }
    }

    /// The narrowest pass in which it is sure to get on.
    pub fn least_rows(&self) -> usize {
        match self.work {
            Work::Generate { .. } => 1,
            Work::Score { longest, .. } => 1 + longest,
        }
    }

    /// The positions that attention spans once all that it now has is processed.
    pub fn reach(&self) -> usize {
        self.ids.len() + self.least_rows() - 1
    }

    pub fn room_to_grow(&self) -> usize {
        self.choice().map_or(0, |choice| choice.most_positions.saturating_sub(self.ids.len()))
    }

    pub fn rank(&self) -> Rank {
        (self.class, self.class == Class::Interactive && self.is_extra_choice(), self.id)
    }
}
