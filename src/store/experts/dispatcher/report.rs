//! What a drive has done so far.

/// Latencies are counted in steps of this many to a doubling, from a microsecond.
const STEPS: f64 = 16.0;

#[derive(Clone, Debug, Default)]
pub struct DriveReport {
    pub bytes: u64,
    /// Experts that the drive failed to give.
    pub faults: u64,
    /// Pieces that the drive read because another drive was late with them.
    pub rescues: u64,
    latencies: Vec<u64>,
}

impl DriveReport {
    pub(super) fn record(&mut self, bytes: usize, seconds: f64) {
        self.bytes += bytes as u64;
        let step = ((seconds * 1e6).log2() * STEPS).round() as usize;
        self.latencies.resize(self.latencies.len().max(step + 1), 0);
        self.latencies[step] += 1;
    }

    /// What has been added since `earlier`. A report starts anew when a card fails, so it may be the smaller.
    pub fn since(&self, earlier: &Self) -> Self {
        let before = earlier.latencies.iter().chain(std::iter::repeat(&0));
        Self {
            bytes: self.bytes.saturating_sub(earlier.bytes),
            faults: self.faults.saturating_sub(earlier.faults),
            rescues: self.rescues.saturating_sub(earlier.rescues),
            latencies: self
                .latencies
                .iter()
                .zip(before)
                .map(|(now, before)| now.saturating_sub(*before))
                .collect(),
        }
    }

    /// The seconds from submission within which `share` of its pieces came.
    pub fn latency(&self, share: f64) -> Option<f64> {
        let wanted = share * self.latencies.iter().sum::<u64>() as f64;
        let mut seen = 0;
        let step = self.latencies.iter().position(|count| {
            seen += count;
            seen > 0 && seen as f64 >= wanted
        })?;
        Some((step as f64 / STEPS).exp2() / 1e6)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_report_that_has_started_anew_adds_nothing() {
        let [mut earlier, mut anew] = [(); 2].map(|()| DriveReport::default());
        earlier.record(9, 0.001);
        earlier.record(9, 0.001);
        anew.record(9, 0.001);
        let added = anew.since(&earlier);
        assert_eq!((added.bytes, added.latency(0.5)), (0, None));
    }

    #[test]
    fn percentiles_are_right_within_a_step() {
        let mut report = DriveReport::default();
        assert_eq!(report.latency(0.5), None);
        for n in 0..=1000 {
            report.record(1, f64::from(n) * 1e-4);
        }
        for share in [0.5, 0.99] {
            assert!((report.latency(share).unwrap() / (0.1 * share) - 1.0).abs() < 0.025);
        }
        let before = report.clone();
        report.record(7, 2.0);
        assert!(
            report.since(&before).bytes == 7 && report.since(&before).latency(0.01).unwrap() > 1.9
        );
    }
}
