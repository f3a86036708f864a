//! How long a picture is expected to take, from a machine's measured rates.

use std::time::Duration;

use indicatif::{HumanCount, HumanDuration};
use serde::{Deserialize, Serialize};

use crate::pictures::Picture;

/// A forecast from which it is worth saying how to shorten it.
const LONG_SECONDS: f64 = 600.0;

/// All in seconds.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PicturePace {
    /// The tower's work for each token, and for each pair of tokens.
    pub tower: [f64; 2],
    /// The text model's attention, for each pair of tokens.
    pub attention: f64,
    /// A pass of so many rows, ascending up to the widest.
    pub passes: Vec<(usize, f64)>,
}

impl PicturePace {
    pub fn tower_seconds(&self, tokens: usize) -> f64 {
        let [per_token, per_pair] = self.tower;
        tokens as f64 * (per_token + per_pair * tokens as f64)
    }

    /// For the tower, and then for its tokens as a prompt.
    pub fn seconds(&self, tokens: usize) -> f64 {
        let passes = self.passes.last().map_or(0.0, |&(widest, seconds)| {
            (tokens / widest) as f64 * seconds + self.pass_seconds(tokens % widest)
        });
        self.tower_seconds(tokens) + passes + self.attention * (tokens as f64).powi(2) / 2.0
    }

    fn pass_seconds(&self, rows: usize) -> f64 {
        let next = self.passes.partition_point(|&(known, _)| known < rows);
        let (fewer, less) = next.checked_sub(1).map_or((0, 0.0), |before| self.passes[before]);
        let (more, longer) = self.passes[next];
        less + (longer - less) * (rows - fewer) as f64 / (more - fewer) as f64
    }
}

/// What a picture will cost, for the user to see before the work.
pub fn describe(picture: &Picture, pace: Option<&PicturePace>) -> String {
    let Picture { file, size, resized, .. } = picture;
    let shrunk = if resized == size { String::new() } else { format!(", shrunk to {resized}") };
    let tokens = HumanCount(picture.tokens() as u64);
    let forecast = pace.map_or_else(String::new, |pace| {
        let seconds = pace.seconds(picture.tokens());
        let advice = if seconds > LONG_SECONDS { "; --picture-tokens N shrinks it" } else { "" };
        format!(
            ", modelled to take about {}{advice}",
            HumanDuration(Duration::from_secs_f64(seconds.max(1.0)))
        )
    });
    format!("{}: {size}{shrunk}, {tokens} tokens{forecast}", file.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_picture_takes_its_tower_whole_passes_and_a_shorter_last_one() {
        let passes = vec![(100, 50.0), (1000, 140.0)];
        let pace = PicturePace { tower: [0.5, 0.0], attention: 0.0, passes };
        assert_eq!([100, 1000, 2550].map(|tokens| pace.seconds(tokens)), [100.0, 640.0, 1650.0]);
    }
}
