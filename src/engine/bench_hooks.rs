//! What the benchmarks in `benches/` put in the place of real drafters, routes and drives.

use std::sync::Arc;

use super::draft::Speculator;
use super::open::MakeReader;
use super::{Engine, Planned};
use crate::compute::Accelerator;
use crate::model::script::Script;

impl Engine {
    pub fn set_drafters(&mut self, speculator: Speculator) {
        self.runner.plan.drafters = speculator.footprint();
        self.speculator = speculator;
    }

    pub fn drafters_mut(&mut self) -> &mut Speculator {
        &mut self.speculator
    }

    pub fn set_routes(&mut self, script: Arc<Script>) {
        self.runner.model.script = Some(script);
    }
}

impl Planned {
    /// The engine will read experts through these readers, which can model a drive. They give the same
    /// bytes for every expert, whose pieces have these checksums. Its buffers are pinned for `copier`.
    pub fn set_readers(
        &mut self,
        make_reader: MakeReader,
        sums: &[u64],
        copier: Arc<dyn Accelerator>,
    ) {
        let drives = Arc::make_mut(&mut self.opened.install.drives);
        for expert in 0..drives.config.expert_count() {
            drives.checksums.record(expert, sums);
        }
        self.make_reader = Some((make_reader, copier));
    }
}
