//! A batch's lines as questions to the engine.

use anyhow::Result;
use serde_json::Value;

use super::Batch;
use super::line::{Name, Request};
use crate::api::{Asked, Client, Style};
use crate::engine::{Generation, Reply};
use crate::jobs::replies::{self, Asker};
use crate::jobs::{Journal, Progress, Room};

impl Asker for Batch<'_> {
    type Question = Request;
    type Name = Name;
    type Notes = Box<dyn Style>;

    fn name(request: Request) -> Name {
        request.name
    }

    fn ask(
        &self,
        request: &Request,
        context: usize,
    ) -> Result<(Vec<Generation>, Self::Notes), Value> {
        let Asked { requests, style, .. } = request.ask(self.intake, context)?;
        Ok((requests.into_iter().map(|(generation, _)| generation).collect(), style))
    }

    fn answered(
        &self,
        name: &Name,
        style: &Self::Notes,
        replies: &[Reply],
    ) -> Result<Value, Value> {
        Ok(name.success(&**style, self.model, replies))
    }

    fn refused(&self, name: &Name, cause: &str) -> Value {
        name.failure("invalid_request", cause)
    }
}

impl Batch<'_> {
    pub(super) fn work(
        &self,
        client: &dyn Client,
        room: Room,
        journal: &mut Journal,
        on_progress: &mut dyn FnMut(Progress) -> bool,
    ) -> Result<()> {
        let mut lines = self.lines_in_running_order();
        let next = |journal: &mut Journal| {
            for (item, line) in &mut lines {
                let line = line?;
                if journal.lacks(item)
                    && let Some(request) = self.settle(item, line, journal)?
                {
                    return Ok(Some((item, request.key, request)));
                }
            }
            Ok(None)
        };
        replies::run(self, next, client, room, journal, on_progress)?;
        if journal.is_complete() { Ok(()) } else { self.input.check_unchanged() }
    }
}
