//! The card as the folders above see it.

use std::sync::atomic::Ordering::Relaxed;

use anyhow::Result;

use super::{Card, PROFILE, memory};
use crate::compute::{
    Accelerator, CardExpert, CardMatrix, CardProfile, Expert, Matrix, Rates, Transfer,
};
use crate::os::Pages;

/// The least memory that is left to other programs, and the same on a card that drives a display.
const HEADROOM_BYTES: usize = 512 << 20;
const DISPLAY_HEADROOM_BYTES: usize = 1536 << 20;

impl Accelerator for Card {
    fn name(&self) -> &str {
        &self.driver.name
    }

    fn flag_value(&self) -> String {
        format!("cuda:{}", self.ordinal)
    }

    fn profile(&self) -> &'static CardProfile {
        &PROFILE
    }

    fn rates(&self) -> Result<Rates> {
        self.measure_rates()
    }

    fn close(&self) {
        self.driver.close();
    }

    fn free_bytes(&self) -> Result<usize> {
        self.driver.free_bytes()
    }

    fn spare_bytes(&self) -> Result<usize> {
        let free = self.driver.free_bytes()?;
        let least =
            if self.driver.drives_a_display { DISPLAY_HEADROOM_BYTES } else { HEADROOM_BYTES };
        Ok(free.saturating_sub(least.max(free / 32)))
    }

    fn peak_bytes(&self) -> usize {
        self.driver.peak_bytes.load(Relaxed)
    }

    fn set_limits(&self, bytes: usize, state_bytes: usize) {
        self.driver.peak_bytes.store(self.driver.held_bytes.load(Relaxed), Relaxed);
        self.driver.retain(bytes as u64);
        self.driver.most_state_bytes.store(state_bytes, Relaxed);
    }

    fn spilled_delta_bytes(&self) -> usize {
        self.driver.delta_bytes[1].load(Relaxed)
    }

    #[cfg(test)]
    fn limit_pinning(&self, bytes: usize) {
        self.driver.most_pinned_bytes.store(bytes.saturating_add(super::mailbox::BYTES), Relaxed);
    }

    #[cfg(test)]
    fn fail_after(&self, waits: usize) {
        self.driver.waits_left.store(waits, Relaxed);
    }

    fn pin(&self, all: &mut [&mut Pages]) {
        memory::pin(&self.driver, all);
    }

    fn copy_matrix(&self, matrix: &Matrix) -> CardMatrix {
        CardMatrix::Cuda(self.load_matrix(matrix))
    }

    fn send(&self, expert: &Expert) -> Transfer {
        Transfer::Cuda(self.start_copy(expert))
    }

    fn receive(&self, Transfer::Cuda(copy): Transfer) -> CardExpert {
        CardExpert::Cuda(self.finish_copy(copy))
    }

    fn finish(&self) -> Result<()> {
        self.driver.finish()
    }

    fn cpu_keeps_up(&self) -> bool {
        PROFILE.cpu_keeps_up(self.pass_rows.load(Relaxed))
    }

    fn cpu_is_busy(&self) -> bool {
        self.cpu_is_busy.load(Relaxed)
    }
}
