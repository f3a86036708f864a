//! The operations that only drafters need.

use anyhow::Result;

use super::attention::Tables;
use super::driver::arguments;
use super::{Card, History, Memory, Rows};
use crate::compute::{DrafterOps, GroupedShape, Past};

impl DrafterOps for Card {
    fn swiglu(&self, mut gate: Rows, up: &Rows) -> Rows {
        let arguments = arguments![gate.row_mut(0), &up.memory, up.values()];
        self.driver.launch_over("swiglu", up.values(), arguments);
        gate
    }

    fn attend_grouped(&self, queries: &Rows, pasts: &[Past<History>], shape: GroupedShape) -> Rows {
        let out = self.unset_rows(pasts.len(), queries.width);
        let tables = Tables::new(self, pasts, usize::MAX);
        let arguments = arguments![
            tables.past(0),
            &tables.segments,
            &queries.memory,
            &out.memory,
            shape.groups,
            shape.head_dim
        ];
        self.driver.launch("attend_grouped", [shape.heads, pasts.len(), 1], 32, arguments);
        out
    }

    fn likeliest(&self, logits: &Rows) -> Result<Vec<[(u32, f32); 2]>> {
        let out = Memory::floats(&self.driver, 4 * logits.count);
        let arguments = arguments![&logits.memory, &out, logits.width];
        self.driver.launch("likeliest", [logits.count, 1, 1], 256, arguments);
        let unpack = |row: [[u32; 2]; 2]| row.map(|[id, bits]| (id, f32::from_bits(bits)));
        Ok(out.read()?.into_iter().map(unpack).collect())
    }
}
