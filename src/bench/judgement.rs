//! What binds a machine's decoding, and which one purchase would help most. All of it is modelled.

use serde::Serialize;

use super::forecast::Rig;
use crate::checkpoint::Pieces;
use crate::engine::PlanSummary;
use crate::os::system::show_bytes;
use crate::plan::forecast::PassShape;

const MORE_MEMORY_BYTES: usize = 64_000_000_000;
/// Quoted: what the makers of PCIe 4 drives state.
const NVME_BYTES_PER_SECOND: f64 = 7e9;
/// What a card of 24 GB holds of K3's trunk. The card's own time for that is too short to count.
const CARD_TRUNK_BYTES: usize = 17_000_000_000;

#[derive(Serialize)]
pub struct Judgement {
    /// A sentence without its full stop.
    pub bound_by: String,
    pub purchase: &'static str,
    #[serde(rename = "tokens_per_s_after")]
    pub tokens_per_second_after: f64,
}

fn decode_rate(rig: &Rig, plan: &PlanSummary) -> f64 {
    1.0 / rig.pass(&PassShape::one_text(plan, 1)).seconds
}

/// The trunk takes the new memory first, and the cache gets the rest.
fn with_more_memory(rig: &Rig, plan: &PlanSummary, bytes: usize) -> PlanSummary {
    let for_trunk = plan.streamed_bytes.min(bytes);
    let slots = (bytes - for_trunk) / Pieces::new(&rig.config).expert_bytes();
    let cache_slots = (plan.cache_slots + slots).min(rig.config.expert_count());
    PlanSummary { streamed_bytes: plan.streamed_bytes - for_trunk, cache_slots, ..plan.clone() }
}

fn bound_by(rig: &Rig, plan: &PlanSummary) -> String {
    let cost = rig.pass(&PassShape::one_text(plan, 1));
    let size = |bytes: f64| show_bytes(bytes as u64);
    let trunk = plan.streamed_bytes as f64;
    if cost.waiting_seconds < cost.seconds / 3.0 && plan.card.is_none() {
        "The memory's bandwidth binds it, since every token sweeps the trunk and its experts".into()
    } else if 2.0 * trunk > cost.bytes {
        format!(
            "Too little memory binds it: {} of the trunk does not fit, and is read again for every token",
            size(trunk)
        )
    } else if cost.bytes / rig.combined_rate > cost.seconds / 2.0 {
        format!(
            "The drives bind it: a token reads {} at {}/s",
            size(cost.bytes),
            size(rig.combined_rate)
        )
    } else {
        "The memory's bandwidth binds it, together with the card's bus if there is one".into()
    }
}

pub fn judge(rig: &Rig, plan: &PlanSummary) -> Judgement {
    let mut with_drive = rig.clone();
    with_drive.own_rate = rig.own_rate.max(NVME_BYTES_PER_SECOND);
    with_drive.combined_rate += NVME_BYTES_PER_SECOND;
    let mut with_card = with_more_memory(rig, plan, CARD_TRUNK_BYTES);
    with_card.trunk_bytes = plan.trunk_bytes.saturating_sub(CARD_TRUNK_BYTES);
    let mut options = vec![
        ("64 GB more memory", decode_rate(rig, &with_more_memory(rig, plan, MORE_MEMORY_BYTES))),
        ("an NVMe drive of 2 TB that reads 7 GB/s", decode_rate(&with_drive, plan)),
    ];
    if plan.card.is_none() && cfg!(target_os = "linux") {
        options.push(("an NVIDIA card of 24 GB", decode_rate(rig, &with_card)));
    }
    let best = options.into_iter().max_by(|one, other| one.1.total_cmp(&other.1));
    let (purchase, tokens_per_second_after) = best.expect("there are several");
    Judgement { bound_by: bound_by(rig, plan), purchase, tokens_per_second_after }
}

impl Judgement {
    pub fn advice(&self) -> String {
        format!(
            "The purchase that would help most is {}, for about {:.2} tokens a second.",
            self.purchase, self.tokens_per_second_after
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bench::measure::Speeds;
    use crate::checkpoint::fixtures::release_config;

    fn judged(
        memory_gigabytes_per_second: f64,
        drive_gigabytes_per_second: f64,
        streamed_bytes: usize,
    ) -> Judgement {
        let rate = 1e9 * memory_gigabytes_per_second;
        let speeds = Speeds {
            bytes_per_second: rate,
            expert_bytes_per_second: rate,
            multiply_adds_per_second: 2e12,
            expert_multiply_adds_per_second: 2e12,
            unaided_multiply_adds_per_second: None,
            card: None,
        };
        let drives = 1e9 * drive_gigabytes_per_second;
        let cache_slots = if streamed_bytes == 0 { 2852 } else { 0 };
        let plan = PlanSummary {
            trunk_bytes: 60_000_000_000,
            streamed_bytes,
            cache_slots,
            ..PlanSummary::default()
        };
        judge(&Rig::with_speeds(&release_config(), speeds, drives, drives), &plan)
    }

    #[test]
    fn each_shortage_is_named_with_its_remedy() {
        let cases = [
            (judged(80.0, 7.0, 40_000_000_000), "Too little memory", "memory"),
            (judged(80.0, 2.0, 0), "The drives", "NVMe"),
            (
                judged(50.0, 40.0, 0),
                "The memory's bandwidth",
                if cfg!(target_os = "linux") { "card" } else { "" },
            ),
        ];
        for (Judgement { bound_by, purchase, .. }, cause, remedy) in cases {
            assert!(
                bound_by.starts_with(cause) && purchase.contains(remedy),
                "{bound_by}: {purchase}"
            );
        }
    }
}
