//! What is stored of a job besides its files, its journal and its rows.

use serde::{Deserialize, Serialize};

use crate::jobs::order::Order;

pub const VERSION: u64 = 1;

#[derive(Clone, Copy, Default, Deserialize, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    /// It has its files, and its order may still change.
    #[default]
    Draft,
    /// For its time, or for its turn.
    Waiting,
    Running,
    Paused,
    Cancelled,
    Done,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Estimate {
    pub seconds: Option<f64>,
    /// Among the items that the forecast has looked at.
    pub will_fail: usize,
}

#[derive(Clone, Default, Deserialize, Serialize)]
#[serde(default)]
pub struct Record {
    pub millrace_job: u64,
    pub id: String,
    /// The name of its first file.
    pub name: String,
    pub files: usize,
    /// Times are in seconds since 1970.
    pub created: u64,
    pub start_at: u64,
    pub state: State,
    pub order: Order,
    /// Present once the order has been checked.
    pub forecast: Option<Estimate>,
    pub items: usize,
    pub done: usize,
    pub failed: usize,
    /// How many of the items are done in the saved rows.
    pub reviewable: usize,
    pub error: Option<String>,
}

impl Record {
    pub fn share(&self) -> f64 {
        self.done as f64 / self.items.max(1) as f64
    }

    pub fn is_due(&self, now: u64) -> bool {
        self.state == State::Running || (self.state == State::Waiting && self.start_at <= now)
    }
}
