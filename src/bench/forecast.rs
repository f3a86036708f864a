//! What speed to expect. These are models, and are labelled so wherever they are shown.

use crate::checkpoint::{Config, Pieces};
use crate::engine::PlanSummary;

/// The share of all experts that are cached, and the share of choices that then hit, on routes
/// fitted to K3's published ones.
const HIT_RATES: [(f64, f64); 11] = [
    (0.0, 0.0),
    (0.0067, 0.15),
    (0.0123, 0.23),
    (0.0238, 0.35),
    (0.0346, 0.41),
    (0.0475, 0.47),
    (0.0713, 0.53),
    (0.0952, 0.58),
    (0.19, 0.71),
    (0.33, 0.81),
    (1.0, 1.0),
];

fn hit_rate(cached_share: f64) -> f64 {
    let span = HIT_RATES.windows(2).find(|span| cached_share <= span[1].0);
    span.map_or(1.0, |span| {
        let ((from, low), (to, high)) = (span[0], span[1]);
        low + (high - low) * (cached_share - from) / (to - from)
    })
}

/// The seconds that a token's reads take. The trunk streams from the model's own drive, and
/// experts come from all at `combined_rate`.
pub fn reading_seconds(
    config: &Config,
    plan: &PlanSummary,
    own_rate: f64,
    combined_rate: f64,
) -> f64 {
    let chosen = config.expert_layers().len() * config.num_experts_per_token;
    let misses = 1.0 - hit_rate(plan.cache_slots as f64 / config.expert_count().max(1) as f64);
    let experts = misses * (chosen * Pieces::new(config).expert_bytes()) as f64;
    let trunk = plan.streamed_bytes as f64;
    (trunk / own_rate).max((trunk + experts) / combined_rate)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::fixtures::release_config;

    #[test]
    fn the_forks_rig_is_bound_at_2_2_tokens_a_second_and_a_streamed_trunk_by_its_drive() {
        let rate = |cache_slots, streamed_bytes| {
            let plan = PlanSummary {
                cache_slots,
                streamed_bytes,
                limit_bytes: 0,
                trunk_bytes: 0,
                cache_bytes: 0,
                context: 0,
            };
            (10.0 / reading_seconds(&release_config(), &plan, 13.6e9, 33.5e9)).round() / 10.0
        };
        assert_eq!([rate(2852, 0), rate(0, 0), rate(0, 45_000_000_000)], [2.2, 1.3, 0.3]);
    }
}
