//! What `benches/` and `tests/` use of the library. None of it is an interface: any release may change it.
//!
//! The compiler takes all that these names reach to be in use. So the list is short, and the build for unit
//! tests leaves it out and still finds dead code.

pub mod checkpoint {
    pub use crate::checkpoint::deltafin::{EXPERTS, expert_file_name};
    pub use crate::checkpoint::synth::{Layout, Preset, Synth};
    pub use crate::checkpoint::tensors::{Tensor, parse_layer, trunk as trunk_tensors};
    pub use crate::checkpoint::vision::{VisionConfig, tensors::all as vision_tensors};
    pub use crate::checkpoint::{Checkpoint, Config, Pieces, hex, released_header};
}

pub mod compute {
    pub use crate::compute::math::highest;
    pub use crate::compute::testing::{Random, packed};
    pub use crate::compute::wgpu::{Kernel, kernel_rates};
    pub use crate::compute::{
        Accelerator, Assignment, BLOCK, Cpu, DeltaInputs, DeltaShape, DeltaWeights, Device,
        DeviceChoice, Expert, ExpertWork, Held, Kernels, Mxfp4Runs, Past, Precision, Processor,
        Queries, Situ,
    };
}

pub mod engine {
    pub use crate::engine::draft::scripted::Scripted;
    pub use crate::engine::draft::{
        Chain, Context, DEEPEST, DSparkShape, DraftCache, DraftSettings, Drafter, Footprint, Guess,
        NewPositions, Speculator, Target,
    };
    pub use crate::engine::{
        Engine, Event, Generation, Keeping, Opened, Options, Planned, Run, Sampling, Scoring,
        Service, Sink, Task, Totals,
    };
}

pub mod model {
    pub use crate::model::footprint::{tensor_bytes, trunk_bytes};
    pub use crate::model::script::{RowKey, ScriptedRow};
    pub use crate::model::vision::{Encoding, Tower, TowerCost};
    pub use crate::model::{Demand, ExpertDelivery, ExpertSource};
}

pub mod os {
    pub use crate::os::system::{memory, tune_heap};
    pub use crate::os::{DirectFile, Extent, Paces, Pages, checksum};

    pub mod reader {
        pub use crate::os::reader::{Reader, ReaderKind, Request, delayed, start};
    }
}

pub mod pictures {
    pub use crate::pictures::{Pixels, Size};
}

pub mod plan {
    pub use crate::bench::forecast::Rig as Machine;
    pub use crate::plan::forecast::{DSPARK_SURVIVALS, Item, Outlook};
}

pub mod setup {
    pub use crate::setup::placement::Situation;
}

pub mod store {
    pub use crate::store::drives::{
        Drive, DriveSet, Drives, Install, Locations, checksums::Checksums, pinned,
    };
    pub use crate::store::experts::{Counts, DriveReport, Experts, Room};
}

pub mod text {
    pub use crate::text::Prompt;
}
