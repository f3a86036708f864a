//! What speed to expect. These are models, and are labelled so wherever they are shown.

use std::time::Duration;

use anyhow::Result;

use super::judgement::{Judgement, judge};
use super::measure::{Speeds, exact_rate, speeds};
use crate::checkpoint::{Config, Pieces, tensors};
use crate::compute::Processor;
use crate::engine::{Options, PlanSummary, Planned};
use crate::model::vision::TowerCost;
use crate::plan::forecast::{PassCost, PassShape};
use crate::plan::picture_pace::PicturePace;
use crate::plan::reading::{hit_rate, missed_bytes, reached_share, together};
use crate::store::drives::Drives;

pub const PROMPT_TOKENS: usize = 512;
/// A few timings of some milliseconds differ by half on a shared machine.
const MEASURING_SPAN: Duration = Duration::from_millis(300);
/// The share of its memory's rate at which a card decodes.
const CARD_EFFICIENCY: f64 = 0.5;
/// Assumed: quantising, norms, KDA and attention take this share of the time that the CPU needs for the trunk's
/// products. A portable GPU leaves them to the CPU.
const BETWEEN_PRODUCTS: f64 = 0.2;

/// The time of that work on a card, as a share of the time of all its products. It is fitted to wide passes of `full` on an H200.
const CARD_BETWEEN_PRODUCTS: f64 = 0.55;

/// Measuring the machine takes two seconds and 240 MB, which a smaller model is better without.
pub fn is_worth_modelling(config: &Config) -> bool {
    config.expert_count() * Pieces::new(config).expert_bytes() >= 4 << 30
}

/// `None` if the model cannot see. It is measured before loading, while memory has room for that.
pub fn picture_pace(planned: &Planned) -> Option<PicturePace> {
    let mut pace = tower_pace(planned)?;
    if is_worth_modelling(&planned.drives().config) {
        let rig = Rig::measure(planned.drives(), planned.processor()).ok()?;
        let (memory, widest) = planned.widest_pass();
        let narrower = (0..).map(|power| 1 << power).take_while(|&rows| rows < widest);
        for rows in narrower.chain([widest]) {
            pace.passes.push((rows, rig.pass(&PassShape::one_text(&memory, rows)).seconds));
        }
    }
    Some(pace)
}

/// The same without the passes of the picture's tokens.
pub fn tower_pace(planned: &Planned) -> Option<PicturePace> {
    let vision = planned.vision().open().ok()?;
    let config = &planned.drives().config;
    let rate = exact_rate(planned.processor()).ok()?;
    let heads = config.linear_attn_config.full_attn_layers.len() * config.num_attention_heads;
    Some(PicturePace {
        tower: TowerCost::of(&vision.config).by_tokens().map(|multiply_adds| multiply_adds / rate),
        attention: (heads * (2 * config.kv_lora_rank + config.qk_rope_head_dim)) as f64 / rate,
        passes: Vec::new(),
    })
}

/// The trunk's bytes stream from the model's own drive, and the experts' come from all at
/// `combined_rate`.
fn seconds_to_read(trunk: f64, experts: f64, own_rate: f64, combined_rate: f64) -> f64 {
    (trunk / own_rate).max((trunk + experts) / combined_rate)
}

/// The seconds that a token's reads take.
pub fn reading_seconds(
    config: &Config,
    plan: &PlanSummary,
    own_rate: f64,
    combined_rate: f64,
) -> f64 {
    let experts = missed_bytes(config, plan.all_slots());
    seconds_to_read(plan.streamed_bytes as f64, experts, own_rate, combined_rate)
}

pub struct Forecast {
    pub tokens_per_second: f64,
    /// After a prompt of [`PROMPT_TOKENS`], with the model loaded and the cache cold.
    pub first_token_s: f64,
    pub streamed_bytes: usize,
    /// Absent for a model so small that no purchase matters.
    pub judgement: Option<Judgement>,
}

impl Forecast {
    /// Measures the CPU and the memory; the drives' rates are given.
    pub fn new(
        config: &Config,
        options: &Options,
        drives: usize,
        own_rate: f64,
        combined_rate: f64,
    ) -> Result<Self> {
        let (plan, processor) = options.forecast(config, drives)?;
        let rig = Rig::new(config, &processor, own_rate, combined_rate)?;
        let shape = |rows| PassShape::one_text(&plan, rows);
        Ok(Self {
            tokens_per_second: 1.0 / rig.pass(&shape(1)).seconds,
            first_token_s: rig.pass_with_hits(&shape(PROMPT_TOKENS), 0.0).seconds,
            streamed_bytes: plan.streamed_bytes,
            judgement: is_worth_modelling(config).then(|| judge(&rig, &plan)),
        })
    }
}

/// A model on a machine.
#[derive(Clone)]
pub struct Rig {
    pub(super) config: Config,
    speeds: Speeds,
    row_seconds: f64,
    /// In bytes a second: the model's own drive, and all together.
    pub own_rate: f64,
    pub combined_rate: f64,
}

impl Rig {
    pub fn measure(drives: &Drives, processor: &Processor) -> Result<Self> {
        Self::measure_later(drives, processor.clone())()
    }

    pub fn measure_later(
        drives: &Drives,
        processor: Processor,
    ) -> impl FnOnce() -> Result<Self> + Send + use<> {
        let rates = || drives.list.iter().map(|drive| drive.bytes_per_second);
        let own_rate = rates().next().unwrap_or(f64::INFINITY);
        let combined_rate = rates().sum::<f64>().max(1.0);
        let config = drives.config.clone();
        move || Self::new(&config, &processor, own_rate, combined_rate)
    }

    fn new(
        config: &Config,
        processor: &Processor,
        own_rate: f64,
        combined_rate: f64,
    ) -> Result<Self> {
        let span = if is_worth_modelling(config) { MEASURING_SPAN } else { Duration::ZERO };
        Ok(Self::with_speeds(config, speeds(processor, span)?, own_rate, combined_rate))
    }

    pub(super) fn with_speeds(
        config: &Config,
        speeds: Speeds,
        own_rate: f64,
        combined_rate: f64,
    ) -> Self {
        Self {
            config: config.clone(),
            row_seconds: row_seconds(config, &speeds),
            speeds,
            own_rate,
            combined_rate,
        }
    }

    /// The bytes of the experts that a pass chooses. Neighbouring rows choose alike, and so count as fewer.
    fn reached_bytes(&self, PassShape { texts, rows, .. }: &PassShape) -> f64 {
        let chosen_share =
            self.config.num_experts_per_token as f64 / self.config.num_experts as f64;
        let strangers = *texts as f64 * (*rows as f64 / *texts as f64).powf(0.8);
        (self.config.expert_count() * Pieces::new(&self.config).expert_bytes()) as f64
            * reached_share(chosen_share, (strangers.round() as usize).max(1))
    }

    /// The more rows, the nearer the cache's hits come to its share of the experts.
    pub fn pass(&self, shape: &PassShape) -> PassCost {
        let cached = shape.memory.all_slots() as f64 / self.config.expert_count().max(1) as f64;
        self.pass_with_hits(
            shape,
            cached + (hit_rate(cached) - cached) / (shape.rows as f64).sqrt(),
        )
    }

    fn pass_with_hits(&self, shape: &PassShape, hit_rate: f64) -> PassCost {
        let PassShape { memory: plan, rows, spilled_bytes, .. } = *shape;
        let reached = self.reached_bytes(shape);
        let trunk = plan.streamed_bytes as f64;
        let experts = (1.0 - hit_rate) * reached;
        let reading = seconds_to_read(trunk, experts, self.own_rate, self.combined_rate);
        let arithmetic = rows as f64 * self.row_seconds;
        let on_host = plan.trunk_bytes as f64;
        let cpu_rate = self.speeds.bytes_per_second;
        let (busy, feeding) = match plan.card.as_ref().zip(self.speeds.card.as_ref()) {
            None => {
                let sweep = on_host / cpu_rate + reached / self.speeds.expert_bytes_per_second;
                (sweep.max(arithmetic), reading)
            }
            Some((card, (profile, rates))) => {
                let card_hits = hit_rate * card.cache_slots as f64 / plan.all_slots().max(1) as f64;
                let sweep = (card.trunk_bytes as f64 + reached) / (CARD_EFFICIENCY * rates.memory);
                let host_rate = if profile.cpu_keeps_up(rows) { cpu_rate } else { rates.bus };
                // A spilled state is read, written, and read again for its drafts.
                let states = 3.0 * spilled_bytes as f64 / rates.bus;
                // Experts cross the bus as they arrive, so the slower of the two sets their pace.
                let sending = (1.0 - card_hits) * reached / rates.bus.max(host_rate);
                (sweep.max(arithmetic) + on_host / host_rate + states, reading.max(sending))
            }
        };
        let seconds = together(busy, feeding);
        PassCost { seconds, waiting_seconds: seconds - busy, bytes: trunk + experts }
    }
}

/// A row's arithmetic, through all layers.
fn row_seconds(config: &Config, speeds: &Speeds) -> f64 {
    let matrices = (0..config.num_hidden_layers).flat_map(|layer| tensors::layer(config, layer));
    let trunk: f64 = matrices.map(|tensor| tensor.elements() as f64).sum();
    let routed = config.expert_layers().len()
        * config.num_experts_per_token
        * 3
        * config.routed_expert_hidden_size
        * config.moe_intermediate_size;
    let left_to_cpu =
        speeds.unaided_multiply_adds_per_second.map_or(0.0, |rate| BETWEEN_PRODUCTS * trunk / rate);
    let products = trunk / speeds.multiply_adds_per_second
        + routed as f64 / speeds.expert_multiply_adds_per_second;
    let on_card = if speeds.card.is_some() { CARD_BETWEEN_PRODUCTS * products } else { 0.0 };
    products + on_card + left_to_cpu
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::checkpoint::fixtures::release_config;

    #[test]
    fn the_forks_rig_is_bound_at_2_2_tokens_a_second_and_a_streamed_trunk_by_its_drive() {
        let rate = |cache_slots, streamed_bytes| {
            let plan = PlanSummary { cache_slots, streamed_bytes, ..PlanSummary::default() };
            (10.0 / reading_seconds(&release_config(), &plan, 13.6e9, 33.5e9)).round() / 10.0
        };
        assert_eq!([rate(2852, 0), rate(0, 0), rate(0, 45_000_000_000)], [2.2, 1.3, 0.3]);
    }
}
