//! The states that the scheduler names: those in memory, and the store on disk behind them.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crate::compute::Processor;
use crate::model::Sequence;
use crate::plan::scheduler::{Class, Ids, Scheduler, StateId};
use crate::store::states::StateStore;
use crate::text::Prompt;

/// The engine takes commands this often while it waits for a write.
const WRITE_WAIT: Duration = Duration::from_millis(50);

pub struct StateTable {
    /// The store's writer shares a state while it writes it.
    held: HashMap<StateId, Arc<Sequence<Processor>>>,
    store: Option<StateStore>,
    /// Whether a task has come since the store was last listed.
    has_new_task: bool,
    has_freed: bool,
}

impl StateTable {
    pub fn new(store: Option<StateStore>) -> Self {
        Self { held: HashMap::new(), store, has_new_task: false, has_freed: false }
    }

    pub fn get(&self, state: StateId) -> &Sequence<Processor> {
        &self.held[&state]
    }

    #[cfg(test)]
    pub fn all(&self) -> impl Iterator<Item = &Sequence<Processor>> {
        self.held.values().map(|sequence| &**sequence)
    }

    pub fn insert(&mut self, state: StateId, sequence: Sequence<Processor>) {
        self.held.insert(state, Arc::new(sequence));
    }

    pub fn take(&mut self, state: StateId) -> Sequence<Processor> {
        Arc::unwrap_or_clone(self.held.remove(&state).expect("the scheduler knows its states"))
    }

    pub fn copy(&mut self, from: StateId, to: StateId) {
        self.insert(to, self.get(from).clone());
    }

    pub fn free(&mut self, state: StateId) {
        self.held.remove(&state);
        self.has_freed = true;
    }

    /// Each thread has a heap of its own, which would keep what the next states take from another.
    pub fn trim_heap(&mut self) {
        if std::mem::take(&mut self.has_freed) {
            crate::os::system::trim_heap();
        }
    }

    fn store(&mut self) -> &mut StateStore {
        self.store.as_mut().expect("the scheduler knows whether there is a disk")
    }

    pub fn write(&mut self, state: StateId, ids: Ids, class: Class) {
        let sequence = Arc::clone(&self.held[&state]);
        self.store().write(state, ids, sequence, class == Class::Bulk);
    }

    pub fn erase(&mut self, ids: Ids) {
        self.store().erase(ids);
    }

    /// `None` if the state is of no use after all.
    pub fn read(&mut self, processor: &Processor, ids: &[u32]) -> Option<Sequence<Processor>> {
        self.store().read(processor, ids)
    }

    /// A stream has started from the state after `ids`.
    pub fn mark_used(&self, ids: &[u32]) {
        if let Some(store) = &self.store {
            store.mark_used(ids);
        }
    }

    pub fn mark_opening(&self, prompt: &Prompt) {
        if let Some(store) = &self.store {
            store.mark_all_on_the_way(prompt.keys().get(..prompt.opening).unwrap_or_default());
        }
    }

    pub fn note_new_task(&mut self) {
        self.has_new_task = true;
    }

    /// Tells the scheduler which writes have ended, and what a new task could start from.
    pub fn report(&mut self, scheduler: &mut Scheduler) {
        let Some(store) = &mut self.store else { return };
        while let Some(written) = store.next_written(Duration::ZERO) {
            scheduler.record_write(written.ticket, written.succeeded);
        }
        if std::mem::take(&mut self.has_new_task) {
            scheduler.set_on_disk(store.list());
        }
    }

    pub fn await_write(&mut self, scheduler: &mut Scheduler) {
        if let Some(written) = self.store().next_written(WRITE_WAIT) {
            scheduler.record_write(written.ticket, written.succeeded);
        }
    }

    pub fn flush(&self) {
        if let Some(store) = &self.store {
            store.flush();
        }
    }
}
