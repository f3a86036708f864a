//! What the kernels can take, and the card's memory that they need.

use anyhow::{Result, ensure};

use super::linear::{GROUP, TERM_BLOCK_BYTES};
use super::{MOST_PARTS, TILE_ROWS, attention, experts, transfer};
use crate::compute::{BLOCK, CardProfile, KernelShape, LOGIT_ROWS, SEGMENT_ENTRIES, SPAN, Widths};

/// The kernels' limits, as in `source/`.
const WIDEST_HEAD: usize = 128;
const WIDEST_INPUT: usize = 4096 * BLOCK;

pub const PROFILE: CardProfile = CardProfile {
    driver_bytes: 800_000_000,
    tile_rows: TILE_ROWS,
    most_cpu_rows: 16,
    transfers_in_flight: transfer::TRANSFERS_IN_FLIGHT,
    working_experts: 2 * transfer::TRANSFERS_IN_FLIGHT + transfer::IDLE_STAGING_BUFFERS + 2,
    transfer_bytes: transfer::staging_bytes,
    check_shape,
    scratch_bytes,
    spill_bytes,
};

/// K3 is far within these limits.
fn check_shape(KernelShape { head_dim, stream_parts, widest_input }: KernelShape) -> Result<()> {
    ensure!(
        head_dim <= WIDEST_HEAD && stream_parts <= MOST_PARTS && widest_input <= WIDEST_INPUT,
        "its kernels take KDA heads of up to {WIDEST_HEAD}, {MOST_PARTS} residual blocks and rows of \
             {WIDEST_INPUT}; this model has {head_dim}, {stream_parts} and {widest_input}"
    );
    Ok(())
}

fn scratch_bytes(widths: &Widths, rows: usize, positions: usize) -> usize {
    let terms = |rows: usize, width: usize| rows.div_ceil(GROUP) * width / BLOCK * TERM_BLOCK_BYTES;
    let tile = rows.min(TILE_ROWS);
    let [latent, inner] = widths.expert;
    let expert_rows = (16 * rows).min(experts::MOST_ROWS);
    let partials = (rows * positions.div_ceil(SPAN)).min(attention::MOST_PARTIALS);
    let [heads, entry] = widths.attention[0];
    // The indexer's scores and choices.
    let scores = (widths.attention.len() - 1)
        * 2
        * (rows * positions).min(attention::MOST_SCORES.max(positions));
    let floats = rows * widths.lasting
        + tile * widths.passing
        + rows.min(LOGIT_ROWS) * widths.logits
        + expert_rows * (2 * (latent + inner) + 8)
        + partials * heads * (entry + 4)
        + scores;
    floats * size_of::<f32>()
        + terms(tile, widths.quantized)
        + terms(expert_rows + 16 * GROUP, latent.max(inner))
}

fn spill_bytes(widths: &Widths, positions: usize, other_bytes: usize) -> usize {
    let width: usize = widths.attention.iter().map(|[_, width]| width).sum();
    let history_bytes = (positions + SEGMENT_ENTRIES) * width * size_of::<f32>();
    history_bytes.max(attention::COPIED_BYTES.min(history_bytes.saturating_add(other_bytes)))
}
