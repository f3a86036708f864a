//! The experts on their way to the card, and when the CPU should take one instead.

use std::collections::VecDeque;
use std::sync::Arc;

use super::buffers::Buffer;
use crate::checkpoint::Pieces;
use crate::compute::{Accelerator, CardExpert, Transfer};

/// The shortest queue that is worth going around.
const LEAST_QUEUE: usize = 2;

/// An expert's buffer stays in the cache for as long as it is here.
pub struct Bus {
    pub card: Arc<dyn Accelerator>,
    /// The layer of all the experts in flight.
    layer: usize,
    in_flight: VecDeque<(usize, Transfer)>,
    /// The card has room for so many experts in flight besides the usual ones.
    pub more_in_flight: usize,
    /// With so many experts in flight, the CPU takes the next. The number grows if the bus runs dry
    /// meanwhile.
    long_queue: usize,
    cpu_has_one: bool,
}

impl Bus {
    pub fn new(card: Arc<dyn Accelerator>) -> Self {
        Self {
            card,
            layer: 0,
            in_flight: VecDeque::new(),
            more_in_flight: 0,
            long_queue: LEAST_QUEUE + 1,
            cpu_has_one: false,
        }
    }

    /// Keeps what was sent ahead for `layer`.
    pub fn start_layer(&mut self, layer: usize) {
        let before = std::mem::replace(&mut self.layer, layer);
        if before != layer {
            self.clear();
        }
        // A CPU that was too slow gets another try in each pass.
        if layer < before {
            self.long_queue = self.long_queue.min(self.card.profile().transfers_in_flight);
        }
    }

    /// Waits for the copies.
    pub fn clear(&mut self) {
        self.in_flight.clear();
    }

    pub fn carries(&self, expert: usize) -> bool {
        self.in_flight.iter().any(|(carried, _)| *carried == expert)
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
        self.in_flight.front().is_some_and(|(_, transfer)| transfer.has_arrived())
    }

    pub fn is_slower_than_cpu(&self) -> bool {
        self.card.cpu_keeps_up()
            && !self.card.cpu_is_busy()
            && self.in_flight.len() >= self.long_queue
    }

    pub fn leave_to_cpu(&mut self) {
        self.cpu_has_one = true;
    }

    /// Adjusts the CPU's share of the experts. Call it once the last batch has been computed.
    pub fn learn(&mut self) {
        if std::mem::take(&mut self.cpu_has_one) {
            match self.in_flight.iter().filter(|(_, transfer)| !transfer.has_arrived()).count() {
                0 => self.long_queue += 1,
                1 => {}
                _ => self.long_queue = LEAST_QUEUE.max(self.long_queue - 1),
            }
        }
    }

    pub fn send(&mut self, expert: usize, buffer: &mut Buffer, pieces: &Pieces) {
        self.card.pin(&mut buffer.pages_mut());
        self.in_flight.push_back((expert, self.card.send(&buffer.view(pieces))));
    }

    /// Waits for the oldest.
    pub fn receive(&mut self) -> Option<(usize, CardExpert)> {
        self.in_flight.pop_front().map(|(expert, transfer)| (expert, self.card.receive(transfer)))
    }
}
