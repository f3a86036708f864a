//! The open tasks: what the scheduler's streams and texts stand for, and the events that they give.

mod reading;

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;

use anyhow::{Result, ensure};

use super::generator::Generator;
use super::sight::picture_loads;
use super::{Event, Finish, Generation, Labels, Scoring, Task, Work};
use crate::checkpoint::vision::VisionPlaces;
use crate::compute::Processor;
use crate::model::Extension;
use crate::plan::memory::MemoryPlan;
use crate::plan::scheduler::{Class, PassPlan, Scheduler, Span, StreamId, TaskId, Text};
use crate::text::Vocabulary;

/// A scoring task is refused unless memory has room for a text of this many ids.
const LEAST_TEXT: usize = 64;
pub use reading::Outcome;

pub type Events = Vec<(TaskId, Event)>;

struct Scorer {
    texts: Vec<Vec<u32>>,
    labels: Labels,
    unscored: usize,
    /// Of its longest text that is scored, with the prefix.
    most_positions: usize,
}

pub struct Tasks {
    pub vocabulary: Arc<Vocabulary>,
    vision: Arc<VisionPlaces>,
    generators: BTreeMap<StreamId, Generator>,
    scorers: HashMap<TaskId, Scorer>,
    /// Those that were closed while their texts were in a pass, which still has their rows.
    closed_scorers: HashMap<TaskId, Scorer>,
    events: Events,
    last_task: TaskId,
}

impl Tasks {
    pub fn new(vocabulary: Arc<Vocabulary>, vision: Arc<VisionPlaces>) -> Self {
        Self {
            vocabulary,
            vision,
            generators: BTreeMap::new(),
            scorers: HashMap::new(),
            closed_scorers: HashMap::new(),
            events: Vec::new(),
            last_task: 0,
        }
    }

    pub fn open(
        &mut self,
        task: Task,
        scheduler: &mut Scheduler,
        memory: &MemoryPlan,
    ) -> Result<TaskId> {
        let id = self.last_task + 1;
        match task.work {
            Work::Generate(generation) => {
                self.generate(id, task.class, generation, scheduler, memory)?
            }
            Work::Score(scoring) => self.score(id, task.class, scoring, scheduler, memory)?,
        }
        self.last_task = id;
        Ok(id)
    }

    fn generate(
        &mut self,
        task: TaskId,
        class: Class,
        generation: Box<Generation>,
        scheduler: &mut Scheduler,
        memory: &MemoryPlan,
    ) -> Result<()> {
        generation.check(memory.config(), memory.context(generation.load()))?;
        let pictures = picture_loads(&self.vision, &generation.prompt, memory.tile_rows())?;
        let context = memory.context(generation.load().with_pictures(&pictures));
        ensure!(
            generation.prompt.ids.len() <= context,
            "too little memory for the pictures of this request.\nShrink them with --picture-tokens, or raise --memory."
        );
        let generation = Arc::<Generation>::from(generation);
        let mut generators = Vec::new();
        let mut replayed = Vec::new();
        for choice in 0..=generation.more_choices {
            let mut generator =
                Generator::new(task, choice, &generation, &pictures, &self.vocabulary, context)?;
            generator.replay(|event| replayed.push((task, event)))?;
            generators.push(generator);
        }
        self.events.extend(replayed);
        generators.retain(|generator| !generator.is_over);
        for (number, generator) in generators.into_iter().enumerate() {
            let supersedes = generator.generation.supersedes;
            let stream =
                scheduler.submit_choice(task, class, number, supersedes, generator.choice());
            self.generators.insert(stream, generator);
        }
        Ok(())
    }

    fn score(
        &mut self,
        task: TaskId,
        class: Class,
        scoring: Scoring,
        scheduler: &mut Scheduler,
        memory: &MemoryPlan,
    ) -> Result<()> {
        scoring.check(memory.config())?;
        let Scoring { prefix, labels, texts } = scoring;
        let labels = Labels::new(&labels);
        let fits = |length: usize| memory.can_score(prefix.len() + length, labels.rows());
        ensure!(
            fits(LEAST_TEXT),
            "too little memory for these instructions and labels.\nRaise --memory, or shorten them."
        );
        let (fitting, too_long): (Vec<_>, Vec<_>) =
            texts.iter().map(Vec::as_slice).enumerate().partition(|(_, ids)| fits(ids.len()));
        for (text, _) in too_long {
            self.events.push((task, Event::Scored { text, logprobs: None }));
        }
        let unscored = fitting.len();
        let longest = fitting.iter().map(|(_, ids)| ids.len()).max().unwrap_or(0);
        let most_positions = prefix.len() + longest;
        scheduler.submit_texts(memory, task, class, &prefix, labels.rows(), fitting.into_iter());
        if unscored > 0 {
            self.scorers.insert(task, Scorer { texts, labels, unscored, most_positions });
        }
        Ok(())
    }

    /// Returns the ends of its unfinished choices.
    pub fn close(&mut self, task: TaskId) -> Vec<Event> {
        self.closed_scorers.extend(self.scorers.remove_entry(&task));
        let generators = self.generators.extract_if(.., |_, generator| generator.task == task);
        generators.map(|(_, mut generator)| generator.end(Finish::Interrupted)).collect()
    }

    pub fn close_all(&mut self) {
        self.generators.clear();
        self.closed_scorers.extend(self.scorers.drain());
    }

    /// Forgets closed tasks that none of these passes carries.
    pub fn forget_closed<'a>(&mut self, plans: impl Iterator<Item = &'a PassPlan> + Clone) {
        let texts = || plans.clone().flat_map(|plan| &plan.texts);
        self.closed_scorers.retain(|&task, _| texts().any(|(_, text)| text.task == task));
    }

    /// Closes an open task with a failure or a refusal.
    pub fn end_with(&mut self, task: TaskId, event: Event) {
        if self.is_open(task) {
            self.close(task);
            self.events.push((task, event));
        }
    }

    pub fn is_open(&self, task: TaskId) -> bool {
        self.scorers.contains_key(&task)
            || self.generators.values().any(|generator| generator.task == task)
    }

    pub fn all_open(&self) -> Vec<TaskId> {
        let generating = self.generators.values().map(|generator| generator.task);
        generating.chain(self.scorers.keys().copied()).collect()
    }

    /// Holds the tasks to a new plan. Returns those that are already too long for it.
    pub fn fit_into(&mut self, memory: &MemoryPlan) -> Vec<TaskId> {
        let mut too_long = Vec::new();
        for generator in self.generators.values_mut() {
            let context = memory.context(generator.load());
            generator.context = generator.context.min(context);
            too_long.extend((generator.ids.len() > context).then_some(generator.task));
        }
        for (&task, Scorer { labels, most_positions, .. }) in &self.scorers {
            too_long.extend((!memory.can_score(*most_positions, labels.rows())).then_some(task));
        }
        too_long
    }

    pub fn has_events(&self) -> bool {
        !self.events.is_empty()
    }

    pub fn take_events(&mut self) -> Events {
        std::mem::take(&mut self.events)
    }

    pub fn generator(&self, stream: StreamId) -> Option<&Generator> {
        self.generators.get(&stream)
    }

    /// The open tasks that a pass works for.
    pub fn in_pass(&self, plan: &PassPlan) -> Vec<TaskId> {
        let mut tasks = Vec::from_iter(plan.spans.iter().flat_map(|span| self.of_span(span)));
        tasks.sort_unstable();
        tasks.dedup();
        tasks
    }

    /// The open tasks that a span works for.
    pub fn of_span(&self, span: &Span) -> Vec<TaskId> {
        let is_open = |task: &TaskId| {
            self.generators.contains_key(&span.stream) || self.scorers.contains_key(task)
        };
        span.tasks.iter().copied().filter(is_open).collect()
    }

    pub fn is_decoding(&self, plan: &PassPlan) -> bool {
        let decodes = |span: &Span| {
            span.rows.len() == 1
                && self.generator(span.stream).is_some_and(|own| !own.is_in_prompt())
        };
        plan.spans.iter().all(decodes)
    }

    /// How many of the span's last rows need logits.
    pub fn logits_needed(&self, span: &Span) -> usize {
        let first = self.generator(span.stream).map_or(usize::MAX, Generator::first_needed);
        span.rows.end.saturating_sub(first.max(span.rows.start))
    }

    fn scorer_of(&self, text: &Text) -> &Scorer {
        self.scorers.get(&text.task).unwrap_or_else(|| &self.closed_scorers[&text.task])
    }

    /// Each text's rows, with those of its labels.
    pub fn text_ids(&self, plan: &PassPlan) -> Vec<(TaskId, Vec<u32>)> {
        let ids = |(_, text): &(usize, Text)| {
            let Scorer { texts, labels, .. } = self.scorer_of(text);
            let own = texts[text.index][text.skipped..].iter().copied();
            (text.task, own.chain(labels.ids()).collect())
        };
        plan.texts.iter().map(ids).collect()
    }

    pub fn extend_with_texts<'a>(
        &'a self,
        plan: &PassPlan,
        extensions: &mut Vec<Extension<'a, Processor>>,
    ) {
        for (span, text) in &plan.texts {
            let Scorer { texts, labels, .. } = self.scorer_of(text);
            labels.extend(extensions, *span, &texts[text.index][text.skipped..]);
        }
    }

    /// Tells the tasks that a span works for.
    pub fn report(&mut self, span: &Span, event: &Event) {
        let tasks = self.of_span(span);
        self.events.extend(tasks.into_iter().map(|task| (task, event.clone())));
    }

    /// Tells the tasks whose prompts or texts are in a pass how far they have come.
    pub fn report_progress(&mut self, plan: &PassPlan, share_done: f64) {
        for spans in plan.by_stream() {
            let Some(generator) = self.generators.get_mut(&spans[0].stream) else { continue };
            let rows = spans[0].rows.start..spans[spans.len() - 1].rows.end;
            self.events
                .extend(generator.progress(rows, share_done).map(|event| (generator.task, event)));
        }
        let mut texts_of = BTreeMap::<TaskId, usize>::new();
        for (_, text) in &plan.texts {
            *texts_of.entry(text.task).or_default() += 1;
        }
        for (task, in_pass) in texts_of {
            let Some(Scorer { texts, unscored, .. }) = self.scorers.get(&task) else { continue };
            let reached = (texts.len() - unscored) as f64 + share_done * in_pass as f64;
            self.events
                .push((task, Event::Prompt { cached: 0, done: reached / texts.len() as f64 }));
        }
    }
}
