//! The events of one request, kept so that any number of clients can read them, each at its own pace.

use crate::engine::{Event, Generation, Output, Score};

/// Only an open request changes its state.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum State {
    Open {
        unfinished_choices: usize,
    },
    Answered,
    /// The request is at fault, so an identical one gets the same refusal.
    Refused,
    /// The engine has failed, or the last client has left. An identical request goes on from its tokens.
    BrokenOff,
}

impl State {
    fn after(self, event: &Event) -> Self {
        let Self::Open { unfinished_choices } = self else { return self };
        match event {
            Event::Output(Output { end: Some(_), .. }) => match unfinished_choices - 1 {
                0 => Self::Answered,
                unfinished_choices => Self::Open { unfinished_choices },
            },
            Event::Refused(_) => Self::Refused,
            Event::Failed(_) => Self::BrokenOff,
            _ => self,
        }
    }

    pub fn is_open(self) -> bool {
        matches!(self, Self::Open { .. })
    }
}

pub struct EventLog {
    pub events: Vec<Event>,
    /// The share of the uncached prompt that is processed.
    pub progress: f64,
    pub state: State,
    pub bytes: usize,
}

impl EventLog {
    pub fn new(choices: usize) -> Self {
        let state = State::Open { unfinished_choices: choices };
        Self { events: Vec::new(), progress: 0.0, state, bytes: 0 }
    }

    /// Gives `generation` the tokens so far, and returns a log for it. The engine will report them again.
    pub fn resume(&self, generation: &mut Generation) -> Self {
        let mut log = Self::new(1 + generation.more_choices);
        // A prompt's scores come before the tokens, so they need all of it done again.
        if generation.prompt_scores.is_some() {
            return log;
        }
        generation.known = vec![Vec::new(); 1 + generation.more_choices];
        for event in &self.events {
            if let Event::Output(Output { choice, token: Some(token), .. }) = event {
                generation.known[*choice].push((token.id, token.score.clone()));
            }
        }
        // Past its prompt, a task does not say how much of that was cached.
        if let (Some(first @ Event::Prompt { .. }), [_, ..]) =
            (self.events.first(), &generation.known[0][..])
        {
            log.add(first.clone());
            log.progress = 1.0;
        }
        log
    }

    pub fn add(&mut self, event: Event) {
        if !self.state.is_open() {
            return;
        }
        self.state = self.state.after(&event);
        let score_bytes = |score: &Score| Score::bytes(score.ids.len());
        match &event {
            Event::Picture { .. } | Event::Pass { .. } | Event::Scored { .. } => return,
            // Only the first report of progress is kept, for its count of cached tokens.
            Event::Prompt { done, .. } => {
                self.progress = *done;
                if !self.events.is_empty() {
                    return;
                }
            }
            Event::PromptScore(score) => self.bytes += score_bytes(score),
            Event::Output(Output { token, .. }) => {
                let score = token.as_ref().and_then(|token| token.score.as_ref());
                self.bytes += score.map_or(0, score_bytes);
            }
            Event::Refused(message) => self.bytes += message.len(),
            Event::Checked(_) | Event::Failed(_) => {}
        }
        self.bytes += 2 * size_of::<Event>();
        self.events.push(event);
    }
}
