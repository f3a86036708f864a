//! What the folders above ask of a graphics card, whichever back end drives it.
//!
//! A back end implements [`Device`](super::Device) and [`Accelerator`]. It adds a variant to each enum
//! here, to [`DeviceChoice`](super::DeviceChoice) and to [`Processor`](super::Processor).

use anyhow::Result;

use super::{Expert, Matrix, Widths, cuda};
use crate::os::Pages;

/// A card's memory, and the bus that leads to it.
pub trait Accelerator: Send + Sync {
    /// The product's name, as its driver gives it.
    fn name(&self) -> &str;
    /// The value of `--device` that picks this card.
    fn flag_value(&self) -> String;
    fn profile(&self) -> &'static CardProfile;
    /// Measures the memory and the bus, which takes a moment.
    fn rates(&self) -> Result<Rates>;
    /// Gives back all that a failed card holds, so that it can be opened again. Whatever was made on it can
    /// then only be dropped.
    fn close(&self);

    fn free_bytes(&self) -> Result<usize>;
    /// The free memory less some headroom, which is larger if the card also drives a display.
    fn spare_bytes(&self) -> Result<usize>;
    /// The most that the card has held since its limits were set, without what the driver adds.
    fn peak_bytes(&self) -> usize;
    /// The card is to hold up to `bytes`, of which sequences' states may take `state_bytes`.
    fn set_limits(&self, bytes: usize, state_bytes: usize);
    /// The KDA states that lie in the host's memory. They stay there until they are freed.
    fn spilled_delta_bytes(&self) -> usize;
    #[cfg(test)]
    fn limit_pinning(&self, bytes: usize);
    #[cfg(test)]
    fn fail_after(&self, waits: usize);

    /// Makes copies from `all` faster, if the driver allows it. Neighbours can then cross in one copy.
    fn pin(&self, all: &mut [&mut Pages]);
    /// Waits for the copy, so that the host may reuse `matrix`.
    fn copy_matrix(&self, matrix: &Matrix) -> CardMatrix;
    /// Starts copying an expert, beside all computing. Its bytes must stay mapped, and should stay as
    /// they are, until the transfer is gone.
    fn send(&self, expert: &Expert) -> Transfer;
    /// Waits for the copy. Computing never does, so the CPU can always get its inputs at once.
    fn receive(&self, transfer: Transfer) -> CardExpert;
    /// Waits for all work, and reports a failure.
    fn finish(&self) -> Result<()>;

    /// Whether the present pass has so few rows that the CPU is a match for the bus.
    fn cpu_keeps_up(&self) -> bool;
    /// Whether the CPU has work in the background, for which an expert would have to wait.
    fn cpu_is_busy(&self) -> bool;
}

/// A back end's limits and memory needs. Plans and forecasts need no open card to use them.
pub struct CardProfile {
    /// What the driver takes of the card's memory for a process.
    pub driver_bytes: usize,
    pub tile_rows: usize,
    /// Up to so many rows, the CPU applies a matrix sooner than the bus could copy it.
    pub most_cpu_rows: usize,
    /// Experts on the bus at once.
    pub transfers_in_flight: usize,
    /// Experts on the card besides those in its cache: in staging buffers, and in use.
    pub working_experts: usize,
    /// The most memory that an expert of `bytes` takes on its way in.
    pub transfer_bytes: fn(bytes: usize) -> usize,
    /// Refuses a model that the kernels cannot take.
    pub check_shape: fn(KernelShape) -> Result<()>,
    /// A bound on the scratch memory of a pass of `rows` that reach back over `positions`.
    pub scratch_bytes: fn(&Widths, rows: usize, positions: usize) -> usize,
    /// What attention needs besides, to copy histories that have spilled to the host. The longest has
    /// `positions`, and the others take at most `other_bytes`.
    pub spill_bytes: fn(&Widths, positions: usize, other_bytes: usize) -> usize,
}

impl CardProfile {
    /// The profile for tests that plan for a card and open none.
    #[cfg(test)]
    pub const REFERENCE: &Self = &cuda::PROFILE;

    /// The part of a card's room for states that KDA states may take. The rest is for histories, which
    /// spill in many small pieces.
    pub fn delta_room(state_bytes: usize) -> usize {
        state_bytes / 4 * 3
    }

    /// Whether the CPU applies the host's matrices in a pass of `rows`. If not, they are copied over.
    pub fn cpu_keeps_up(&self, rows: usize) -> bool {
        rows <= self.most_cpu_rows
    }
}

/// The sizes of a model on which kernels may have a limit.
pub struct KernelShape {
    pub head_dim: usize,
    /// The blocks of the residual stream, and its running sum.
    pub stream_parts: usize,
    /// The columns of the widest matrix.
    pub widest_input: usize,
}

/// Rates of copying, in bytes a second.
#[derive(Clone)]
pub struct Rates {
    /// Within the card, counting what is read and what is written.
    pub memory: f64,
    /// From pinned memory to the card.
    pub bus: f64,
}

/// A matrix, wherever it is held.
pub enum Weights {
    Host(Matrix),
    Card(CardMatrix),
}

impl Weights {
    pub fn into_host(self) -> Option<Matrix> {
        match self {
            Self::Host(matrix) => Some(matrix),
            Self::Card(_) => None,
        }
    }

    pub fn rows(&self) -> usize {
        match self {
            Self::Host(matrix) => matrix.rows(),
            Self::Card(CardMatrix::Cuda(matrix)) => matrix.rows(),
        }
    }
}

/// A matrix in a card's memory.
pub enum CardMatrix {
    Cuda(cuda::LoadedMatrix),
}

/// An expert in a card's memory.
pub enum CardExpert {
    Cuda(cuda::LoadedExpert),
}

/// An expert on its way to a card. Dropping it waits for the copy.
pub enum Transfer {
    Cuda(cuda::ExpertCopy),
}

impl Transfer {
    pub fn has_arrived(&self) -> bool {
        match self {
            Self::Cuda(copy) => copy.has_arrived(),
        }
    }
}
