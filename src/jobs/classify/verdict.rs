//! The columns that `classify` adds.

use crate::compute::math::highest;
use crate::documents::output::Cell;

pub struct Verdicts {
    pub labels: Vec<String>,
    pub review_below: Option<f32>,
}

impl Verdicts {
    pub fn columns(&self) -> Vec<String> {
        let mut columns = vec!["label".to_owned()];
        columns.extend(self.labels.iter().map(|name| format!("p_{name}")));
        columns.push("margin".into());
        columns.extend(self.review_below.map(|_| "review".into()));
        columns
    }

    /// `shares` is empty for an item with no label, which is for a person to look at too.
    pub fn cells(&self, shares: &[f32]) -> Vec<Cell<'_>> {
        let mut cells = vec![Cell::Empty; self.labels.len() + 2];
        let mut margin = None;
        if let [first, second] = highest(shares, 2)[..] {
            margin = Some(Cell::as_written(shares[first as usize] - shares[second as usize]));
            cells = vec![Cell::Text(self.labels[first as usize].as_str().into())];
            cells.extend(shares.iter().copied().chain(margin).map(Cell::Probability));
        }
        let review = |least| Cell::Review(margin.is_none_or(|margin| margin < least));
        cells.extend(self.review_below.map(review));
        cells
    }
}
