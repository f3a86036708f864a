//! One choice of one task: its ids so far, and how logits become its next token and text.

use std::ops::Range;
use std::sync::Arc;

use anyhow::Result;
use sha2::{Digest, Sha256};

use super::logits::Score;
use super::{End, Event, Finish, Generation, Mode, Output, Token};
use crate::plan::load::{Load, PictureLoad};
use crate::plan::scheduler::{Choice, TaskId};
use crate::text::{Decoder, Delta, Guide, ReplyParser, Stops, Vocabulary};

enum Reader {
    Raw(Decoder),
    Chat(Box<ReplyParser>),
}

pub struct Generator {
    pub task: TaskId,
    pub choice: usize,
    pub generation: Arc<Generation>,
    pictures: Vec<PictureLoad>,
    /// The prompt, then the reply.
    pub ids: Vec<u32>,
    /// The positions that its first pass found already processed.
    cached: Option<usize>,
    pub is_over: bool,
    /// The most positions that it may reach.
    pub context: usize,
    /// Prompt positions whose score has been reported or is not wanted.
    scored: usize,
    vocabulary: Arc<Vocabulary>,
    reader: Reader,
    stops: Stops,
    pub guide: Option<Guide>,
    logits_hash: Sha256,
}

impl Generator {
    pub fn new(
        task: TaskId,
        choice: usize,
        generation: &Arc<Generation>,
        pictures: &[PictureLoad],
        vocabulary: &Arc<Vocabulary>,
        context: usize,
    ) -> Result<Self> {
        let wants_scores = choice == 0 && generation.prompt_scores.is_some();
        Ok(Self {
            task,
            choice,
            generation: Arc::clone(generation),
            pictures: pictures.to_vec(),
            ids: generation.prompt.ids.clone(),
            cached: None,
            is_over: false,
            context,
            scored: if wants_scores { 0 } else { generation.prompt.ids.len() },
            vocabulary: Arc::clone(vocabulary),
            reader: match generation.mode {
                Mode::Raw => Reader::Raw(Decoder::default()),
                Mode::Chat { thinking } => {
                    Reader::Chat(Box::new(ReplyParser::new(vocabulary, thinking)?))
                }
            },
            stops: Stops::new(&generation.stops),
            guide: generation.guide.as_ref().map(Guide::fork),
            logits_hash: Sha256::new(),
        })
    }

    pub fn prompt_length(&self) -> usize {
        self.generation.prompt.ids.len()
    }

    pub fn is_in_prompt(&self) -> bool {
        self.ids.len() == self.prompt_length()
    }

    /// The first position whose logits are needed. It cannot start from a state beyond that.
    pub fn first_needed(&self) -> usize {
        if self.scored < self.prompt_length() { self.scored } else { self.ids.len() - 1 }
    }

    /// How many positions it may process beyond its ids before it reaches a limit.
    pub fn room_to_grow(&self) -> usize {
        let last = self
            .generation
            .max_new
            .map_or(usize::MAX, |most| most.saturating_add(self.prompt_length()) - 1);
        last.min(self.context).saturating_sub(self.ids.len())
    }

    /// The most that it takes alone before its reply.
    pub fn load(&self) -> Load {
        self.generation.load().with_pictures(&self.pictures)
    }

    /// What the scheduler needs to know of it.
    pub fn choice(&self) -> Choice {
        Choice {
            ids: [&self.generation.prompt.keys(), &self.ids[self.prompt_length()..]].concat(),
            pictures: self.pictures.clone(),
            prompt_length: self.prompt_length(),
            choices: 1 + self.generation.more_choices,
            first_needed: self.first_needed(),
            most_positions: self.ids.len() + self.room_to_grow(),
            boundaries: self.generation.prompt.boundaries.clone(),
            result_bytes: if self.choice == 0 { self.generation.load().other_bytes } else { 0 },
        }
    }

    /// How far its prompt has come, once a pass has carried `rows` through a share of the layers.
    pub fn progress(&mut self, rows: Range<usize>, share_done: f64) -> Option<Event> {
        let cached = *self.cached.get_or_insert(rows.start);
        let reached = rows.start.saturating_sub(cached) as f64 + share_done * rows.len() as f64;
        let done = (reached / (self.ids.len() - cached) as f64).min(1.0);
        (self.choice == 0 && self.is_in_prompt()).then_some(Event::Prompt { cached, done })
    }

    /// Takes the logits after `position`, which is [`Generator::first_needed`].
    pub fn take(
        &mut self,
        position: usize,
        logits: &[f32],
        mut emit: impl FnMut(Event),
    ) -> Result<()> {
        if let Some(count) =
            self.generation.prompt_scores.filter(|_| self.scored < self.prompt_length())
        {
            emit(Event::PromptScore(Score::of(logits, self.ids.get(position + 1).copied(), count)));
            self.scored += 1;
        }
        if position + 1 < self.ids.len() {
            return Ok(());
        }
        if self.generation.max_new == Some(0) {
            emit(self.end(Finish::MaxNew));
            return Ok(());
        }
        let id = self.choose(logits)?;
        let score = self.generation.scores.map(|count| match &self.generation.watched[..] {
            [] => Score::of(logits, Some(id), count),
            watched => Score::of_ids(logits, Some(id), watched.to_vec()),
        });
        emit(self.push(id, score)?);
        Ok(())
    }

    /// Goes through the tokens that its generation already knows.
    pub fn replay(&mut self, mut emit: impl FnMut(Event)) -> Result<()> {
        let generation = Arc::clone(&self.generation);
        for (id, score) in generation.known.get(self.choice).into_iter().flatten() {
            if !self.is_over {
                emit(self.push(*id, score.clone())?);
            }
        }
        Ok(())
    }

    fn push(&mut self, id: u32, score: Option<Score>) -> Result<Event> {
        if let Some(guide) = self.guide.as_mut().filter(|_| !self.vocabulary.is_stop(id)) {
            guide.accept(id)?;
        }
        self.ids.push(id);
        let (is_reasoning, is_content) = match &self.reader {
            Reader::Raw(_) => (false, !self.vocabulary.is_stop(id)),
            Reader::Chat(parser) => {
                (parser.is_thinking(), parser.is_in_content() && !self.vocabulary.is_control(id))
            }
        };
        let deltas = match &mut self.reader {
            _ if self.vocabulary.is_stop(id) => Vec::new(),
            Reader::Raw(decoder) => vec![Delta::Content(decoder.push(self.vocabulary.bytes(id)))],
            Reader::Chat(parser) => parser.push(id),
        };
        let mut output = Output {
            choice: self.choice,
            token: Some(Token { id, score, is_reasoning, is_content }),
            deltas: self.cut(deltas),
            end: None,
        };
        let ends = [
            (self.stops.stopped, Finish::StopString),
            (self.vocabulary.is_stop(id), Finish::StopToken),
            (
                self.generation.max_new == Some(self.ids.len() - self.prompt_length()),
                Finish::MaxNew,
            ),
            (self.ids.len() > self.context, Finish::ContextFull),
        ];
        if let Some((_, finish)) = ends.into_iter().find(|(ends, _)| *ends) {
            self.close(finish, &mut output);
        }
        Ok(Event::Output(output))
    }

    fn choose(&mut self, logits: &[f32]) -> Result<u32> {
        self.logits_hash.update(bytemuck::cast_slice::<_, u8>(logits));
        let sampling = &self.generation.sampling;
        let mut adjusted = logits.to_vec();
        sampling.adjust(&mut adjusted, &self.ids, self.prompt_length());
        if let Some(guide) = &mut self.guide {
            guide.restrict(&mut adjusted)?;
        }
        Ok(sampling.choose(&adjusted, self.choice, self.ids.len()))
    }

    /// Passes the content through the stop strings, and drops what is empty.
    fn cut(&mut self, deltas: Vec<Delta>) -> Vec<Delta> {
        let cut = |delta| match delta {
            _ if self.stops.stopped => None,
            Delta::Content(text) => {
                Some(self.stops.push(&text)).filter(|text| !text.is_empty()).map(Delta::Content)
            }
            other => Some(other),
        };
        deltas.into_iter().filter_map(cut).collect()
    }

    fn close(&mut self, finish: Finish, output: &mut Output) {
        let rest = match &mut self.reader {
            Reader::Raw(decoder) => vec![Delta::Content(std::mem::take(decoder).finish())],
            Reader::Chat(parser) => parser.finish(),
        };
        output.deltas.extend(self.cut(rest));
        output
            .deltas
            .extend(Some(self.stops.finish()).filter(|held| !held.is_empty()).map(Delta::Content));
        output.end =
            Some(End { finish, logits_sha256: self.logits_hash.clone().finalize().into() });
        self.is_over = true;
    }

    /// Ends it without a further token.
    pub fn end(&mut self, finish: Finish) -> Event {
        let mut output = Output { choice: self.choice, token: None, deltas: Vec::new(), end: None };
        self.close(finish, &mut output);
        Event::Output(output)
    }
}
