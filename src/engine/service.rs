//! The engine on a thread of its own, for callers that must stay responsive through a long layer.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{self, Receiver, RecvTimeoutError, Sender};
use std::sync::{Arc, Mutex};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use serde::{Deserialize, Serialize};

use super::{Census, Class, Engine, Event, Output, Task, Totals, Work};
use crate::os::Awake;
use crate::plan::scheduler::TaskId;
use crate::store::experts::DriveReport;

/// How often an idle engine looks at the machine's memory, and how soon it lets the machine sleep.
const IDLE_INTERVAL: Duration = Duration::from_secs(2);

/// A sink is called on the engine's thread, so it must not block. It is dropped when its task is over.
pub type Sink = Box<dyn FnMut(Event) + Send>;

/// How a task is ended from outside.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Stop {
    /// Each unfinished choice still gets its end.
    Interrupt,
    /// Nothing more is reported.
    Cancel,
}

/// Dropping a ticket cancels its task.
pub struct Ticket(Box<dyn Fn(Stop) + Send + Sync>);

impl Ticket {
    pub fn new(stop: impl Fn(Stop) + Send + Sync + 'static) -> Self {
        Self(Box::new(stop))
    }

    pub fn interrupt(&self) {
        (self.0)(Stop::Interrupt);
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        (self.0)(Stop::Cancel);
    }
}

enum Command {
    Submit(Vec<(u64, Task, Sink)>),
    Stop(u64, Stop),
    Quit,
}

#[derive(Clone, Default)]
pub struct Status {
    pub totals: Totals,
    pub generated_tokens: u64,
    pub interactive: Census,
    pub bulk: Census,
    /// Each drive's directory and report.
    pub drives: Vec<(String, DriveReport)>,
}

/// Dropping the service waits for the current layer, and for states to reach the disk.
pub struct Service {
    commands: Sender<Command>,
    status: Arc<Mutex<Status>>,
    tickets: AtomicU64,
    thread: Mutex<Option<JoinHandle<()>>>,
}

impl Service {
    pub fn start(engine: Engine) -> Result<Self> {
        let (commands, received) = mpsc::channel();
        let status = Arc::default();
        let mut worker = Worker {
            engine,
            listeners: HashMap::new(),
            status: Arc::clone(&status),
            generated_tokens: 0,
            awake: None,
        };
        worker.publish();
        let thread =
            thread::Builder::new().name("engine".into()).spawn(move || worker.run(&received));
        let thread = thread.context("cannot start a thread; raise the process limit")?;
        Ok(Self { commands, status, tickets: AtomicU64::new(0), thread: Mutex::new(Some(thread)) })
    }

    /// No pass starts between these tasks.
    pub fn submit_all(&self, tasks: Vec<(Task, Sink)>) -> Vec<Ticket> {
        let mut tickets = Vec::new();
        let mut numbered = Vec::new();
        for (task, sink) in tasks {
            let number = self.tickets.fetch_add(1, Ordering::Relaxed);
            let commands = self.commands.clone();
            tickets.push(Ticket::new(move |stop| drop(commands.send(Command::Stop(number, stop)))));
            numbered.push((number, task, sink));
        }
        let _ = self.commands.send(Command::Submit(numbered));
        tickets
    }

    pub fn status(&self) -> Status {
        self.status.lock().expect("no holder panics").clone()
    }

    pub fn is_alive(&self) -> bool {
        let thread = self.thread.lock().expect("no holder panics");
        thread.as_ref().is_some_and(|thread| !thread.is_finished())
    }

    /// Tasks that are not over get no further event.
    pub fn stop(&self) {
        let _ = self.commands.send(Command::Quit);
        let thread = self.thread.lock().expect("no holder panics").take();
        let _ = thread.map(JoinHandle::join);
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.stop();
    }
}

struct Listener {
    ticket: u64,
    sink: Sink,
    /// Tokens of an earlier run that are still to be reported again. They do not count as generated.
    known_tokens: usize,
}

struct Worker {
    engine: Engine,
    listeners: HashMap<TaskId, Listener>,
    status: Arc<Mutex<Status>>,
    generated_tokens: u64,
    /// Held only while there is work, so that an open chat or an idle server lets the machine sleep.
    awake: Option<Awake>,
}

impl Worker {
    fn run(mut self, commands: &Receiver<Command>) {
        loop {
            let patience = if self.engine.is_busy() { Duration::ZERO } else { IDLE_INTERVAL };
            match commands.recv_timeout(patience) {
                Ok(Command::Submit(tasks)) => {
                    for (ticket, task, sink) in tasks {
                        self.submit(ticket, task, sink);
                    }
                }
                Ok(Command::Stop(ticket, stop)) => self.stop(ticket, stop),
                Ok(Command::Quit) | Err(RecvTimeoutError::Disconnected) => break,
                Err(RecvTimeoutError::Timeout) if self.engine.is_busy() => self.step(),
                Err(RecvTimeoutError::Timeout) => self.idle(),
            }
        }
        self.listeners.clear();
        self.engine.wind_down();
        self.publish();
    }

    fn submit(&mut self, ticket: u64, task: Task, mut sink: Sink) {
        let known_tokens = match &task.work {
            Work::Generate(generation) => generation.known.iter().map(Vec::len).sum(),
            Work::Score(_) => 0,
        };
        match self.engine.submit(task) {
            Ok(task) => drop(self.listeners.insert(task, Listener { ticket, sink, known_tokens })),
            Err(error) => sink(Event::Refused(format!("{error:#}"))),
        }
    }

    fn stop(&mut self, ticket: u64, stop: Stop) {
        let stopped = self.listeners.extract_if(|_, listener| listener.ticket == ticket).next();
        let Some((task, mut listener)) = stopped else { return };
        for event in self.engine.cancel(task) {
            if stop == Stop::Interrupt {
                (listener.sink)(event);
            }
        }
    }

    fn idle(&mut self) {
        self.awake = None;
        self.engine.states.report(&mut self.engine.scheduler);
        // A fault here will show again, to a task.
        let _ = self.engine.runner.upkeep();
    }

    fn step(&mut self) {
        if !self.listeners.is_empty() {
            self.awake.get_or_insert_with(Awake::hold);
        }
        let events = self.engine.step();
        let mut may_be_over = BTreeSet::new();
        for (task, event) in &events {
            if let Event::Output(Output { token: Some(_), .. }) = event {
                match self.listeners.get_mut(task).filter(|it| it.known_tokens > 0) {
                    Some(listener) => listener.known_tokens -= 1,
                    None => self.generated_tokens += 1,
                }
            }
            may_be_over.extend(event.may_be_last().then_some(*task));
        }
        // A listener that sees its last event finds it counted.
        self.publish();
        for (task, event) in events {
            if let Some(listener) = self.listeners.get_mut(&task) {
                (listener.sink)(event);
            }
        }
        for task in may_be_over.into_iter().filter(|&task| !self.engine.tasks.is_open(task)) {
            self.listeners.remove(&task);
        }
    }

    fn publish(&mut self) {
        let engine = &self.engine;
        let drives = engine.drive_reports();
        let drives = drives.map(|(drive, report)| (drive.path().display().to_string(), report));
        *self.status.lock().expect("no holder panics") = Status {
            totals: engine.totals(),
            generated_tokens: self.generated_tokens,
            interactive: engine.scheduler.census(Class::Interactive),
            bulk: engine.scheduler.census(Class::Bulk),
            drives: drives.collect(),
        };
    }
}
