//! The one wait of a layer. A router is a long chain of additions that occupies little of the card, so
//! it runs in a queue of its own while other products go on.

use std::sync::atomic::Ordering;

use anyhow::{Result, ensure};

use super::Card;
use super::driver::{Event, Queue, arguments};
use super::linear::Operands;
use super::memory::Memory;
use super::rows::Rows;
use crate::compute::{CardMatrix, Choice, Router, Routing, Weights, non_finite};

impl Card {
    pub(super) fn route_rows(
        &self,
        &Router { gate, bias, rule: Routing { top_k, scaling } }: &Router<&Weights, &Memory>,
        x: &Rows,
        meanwhile: impl FnOnce(),
    ) -> Result<Vec<Vec<Choice>>> {
        let Weights::Card(CardMatrix::Cuda(gate)) = gate else {
            unreachable!("routers are on the card")
        };
        let logits = self.unset_rows(x.count, bias.float_count());
        let choices = Memory::floats(&self.driver, x.count * top_k * 2);
        let ready = Event::new(&self.driver);
        ready.mark(Queue::Compute);
        ready.hold_back(Queue::Routing);
        self.multiply(
            Queue::Routing,
            &[gate.product(&x.memory, &logits)],
            x.width,
            Operands::Bf16 { heads: 1 },
        );
        let arguments = arguments![&logits.memory, bias, &choices, logits.width, top_k, scaling];
        self.driver.launch_in(Queue::Routing, "route", [x.count, 1, 1], 256, arguments);
        // The CPU's products would hold up the reads.
        if !self.has_host_matrices.load(Ordering::Relaxed) {
            meanwhile();
        }
        let choices = self.mailbox.read::<[u32; 2]>(&choices, Queue::Routing)?;
        ensure!(
            choices.iter().all(|[expert, _]| (*expert as usize) < logits.width),
            non_finite("router scores")
        );
        let choice = |&[expert, weight]: &[u32; 2]| Choice {
            expert: expert as usize,
            weight: f32::from_bits(weight),
        };
        Ok(choices.chunks(top_k).map(|row| row.iter().map(choice).collect()).collect())
    }
}
