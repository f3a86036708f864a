//! The experts on their way to the card, and the timings by which the CPU gets its share instead.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use super::buffers::Buffer;
use super::split::Split;
use crate::checkpoint::Pieces;
use crate::compute::{Accelerator, CardExpert, Transfer};

/// An expert's buffer stays in the cache for as long as it is here.
pub struct Bus {
    pub card: Arc<dyn Accelerator>,
    /// The layer of all the experts in flight.
    layer: usize,
    in_flight: VecDeque<InFlight>,
    /// The card has room for so many experts in flight besides the usual ones.
    pub more_in_flight: usize,
    split: Split,
    /// How many experts the CPU is working on, and since when.
    left_to_cpu: Option<(usize, Instant)>,
}

struct InFlight {
    expert: usize,
    transfer: Transfer,
    /// When the bus began on it, if that was seen.
    began: Option<Instant>,
}

impl Bus {
    pub fn new(card: Arc<dyn Accelerator>) -> Self {
        Self {
            card,
            layer: 0,
            in_flight: VecDeque::new(),
            more_in_flight: 0,
            split: Split::default(),
            left_to_cpu: None,
        }
    }

    /// Keeps what was sent ahead for `layer`.
    pub fn start_layer(&mut self, layer: usize) {
        let before = std::mem::replace(&mut self.layer, layer);
        if before != layer {
            self.clear();
        }
        if layer < before {
            self.split.start_pass();
        }
    }

    /// Waits for the copies.
    pub fn clear(&mut self) {
        self.in_flight.clear();
        self.left_to_cpu = None;
    }

    pub fn carries(&self, expert: usize) -> bool {
        self.in_flight.iter().any(|carried| carried.expert == expert)
    }

    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    /// How many more may be sent now.
    pub fn room(&self) -> usize {
        let most = self.card.profile().transfers_in_flight + self.more_in_flight;
        most.saturating_sub(self.in_flight.len())
    }

    pub fn is_full(&self) -> bool {
        self.room() == 0
    }

    pub fn has_arrival(&self) -> bool {
        self.in_flight.front().is_some_and(|oldest| oldest.transfer.has_arrived())
    }

    pub fn has_cpu_beside_it(&self) -> bool {
        self.card.cpu_keeps_up() && !self.card.cpu_is_busy()
    }

    /// How many of the experts that are at hand the CPU should take.
    pub fn cpu_share(&self, at_hand: usize) -> usize {
        if at_hand == 0 || !self.has_cpu_beside_it() {
            return 0;
        }
        let pending = self.in_flight.iter().rev().take_while(|sent| !sent.transfer.has_arrived());
        self.split.cpu_share(at_hand, pending.count())
    }

    pub fn leave_to_cpu(&mut self, experts: usize) {
        self.left_to_cpu = Some((experts, Instant::now()));
    }

    /// Call it once the last batch has been computed.
    pub fn time_cpu(&mut self) {
        if let Some((experts, since)) = self.left_to_cpu.take() {
            self.split.cpu.record(since.elapsed().as_secs_f64() / experts as f64);
        }
    }

    pub fn send(&mut self, expert: usize, buffer: &mut Buffer, pieces: &Pieces) {
        self.card.pin(&mut buffer.pages_mut());
        let began = self.is_idle().then(Instant::now);
        let transfer = self.card.send(&buffer.view(pieces));
        self.in_flight.push_back(InFlight { expert, transfer, began });
    }

    /// Waits for the oldest.
    pub fn receive(&mut self) -> Option<(usize, CardExpert)> {
        let InFlight { expert, transfer, began } = self.in_flight.pop_front()?;
        let sees_its_end = !transfer.has_arrived();
        let on_card = self.card.receive(transfer);
        if sees_its_end {
            if let Some(began) = began {
                self.split.bus.record(began.elapsed().as_secs_f64());
            }
            if let Some(next) = self.in_flight.front_mut() {
                next.began = Some(Instant::now());
            }
        }
        Some((expert, on_card))
    }
}
