//! How the experts on the host are divided between the bus and the CPU. Plain logic, with no clock.

/// The most experts that the CPU takes at once, since nobody feeds the bus meanwhile.
const MOST_FOR_CPU: usize = 4;
/// The weight of one timing in an estimate.
const LEARNING: f64 = 0.05;
/// One stall must not shut either side out, so a timing counts as at most this many times the estimate.
const MOST_SURPRISE: f64 = 3.0;
/// A CPU that has been slower than so many transfers is tried again in each pass.
const RETRIED_COST: f64 = 5.0;

/// The seconds that an expert takes.
#[derive(Default)]
pub struct Estimate(Option<f64>);

impl Estimate {
    pub fn record(&mut self, seconds: f64) {
        let mean = self.0.get_or_insert(seconds);
        *mean += LEARNING * (seconds.min(MOST_SURPRISE * *mean) - *mean);
    }
}

#[derive(Default)]
pub struct Split {
    pub cpu: Estimate,
    pub bus: Estimate,
}

impl Split {
    pub fn start_pass(&mut self) {
        if let (Some(cpu), Some(bus)) = (&mut self.cpu.0, self.bus.0) {
            *cpu = cpu.min(RETRIED_COST * bus);
        }
    }

    /// The share of `at_hand` with which the CPU and the bus are both done soonest. The bus has `pending`
    /// transfers to finish first.
    pub fn cpu_share(&self, at_hand: usize, pending: usize) -> usize {
        // Until both have been timed, each gets some work.
        let cost = self.cpu.0.zip(self.bus.0).map_or(2.0, |(cpu, bus)| cpu / bus);
        let finish = |share: &usize| (*share as f64 * cost).max((pending + at_hand - share) as f64);
        let shares = 0..=at_hand.min(MOST_FOR_CPU);
        shares.min_by(|a, b| finish(a).total_cmp(&finish(b))).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cpus_share_follows_its_speed_up_and_down() {
        let mut split = Split::default();
        split.bus.record(1.0);
        let mut settled_share = |seconds| {
            for layer in 0..400 {
                if layer % 40 == 0 {
                    split.start_pass();
                }
                if split.cpu_share(7, 0) > 0 {
                    split.cpu.record(seconds);
                }
            }
            split.cpu_share(7, 0)
        };
        assert_eq!([0.5, 2.2, 40.0, 1.2].map(&mut settled_share), [4, 2, 0, 3]);
    }

    #[test]
    fn a_lone_expert_goes_where_it_is_done_sooner() {
        let share = |seconds, pending| {
            Split { cpu: Estimate(Some(seconds)), bus: Estimate(Some(1.0)) }.cpu_share(1, pending)
        };
        assert_eq!([share(0.6, 0), share(1.5, 0), share(1.5, 1)], [1, 0, 1]);
    }
}
