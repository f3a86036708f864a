//! Any GPU with Metal or Vulkan, through wgpu. It holds no state of the model's: the CPU hands it the 8-bit
//! products of wide passes, and does any of them itself that the GPU declines or fails at.

mod adapters;
#[cfg(not(test))]
mod ceilings;
mod choice;
mod copies;
mod memory;
mod operands;
mod pipelines;
#[cfg_attr(target_os = "linux", path = "vulkan.rs")]
#[cfg_attr(target_os = "macos", path = "metal.rs")]
mod platform;
mod shaders;
mod submission;
#[cfg(test)]
pub mod tests;
mod tiles;
mod trial;
mod verdicts;
mod workspace;

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, Once, OnceLock};

use anyhow::{Context, Result, anyhow, ensure};

use crate::os::Pages;
pub use adapters::{Identity, Kind};
#[cfg(not(test))]
pub use ceilings::kernel_rates;
pub use choice::{Candidate, LEAST_WORK, Reach, Trials, automatic, candidates, named};
use memory::Adopted;
pub use operands::{Product, TermPair, Weights, has_usual_scales};
use pipelines::Pipelines;
pub use shaders::Kernel;
use shaders::{Format, Shader, TILE_ROWS};
use tiles::MOST_TILES;
pub use trial::{Rate, Verdict};
pub use verdicts::{TRIAL_COMMAND, answer_parent};
use workspace::{MOST_PAIRS, MOST_RESULTS, Workspace};

/// Submissions at once: two of experts, and one of the trunk beside them.
const WORKSPACES: usize = 3;
/// A GPU that has failed so often is not used again.
const MOST_FAILURES: usize = 3;

pub struct Gpu {
    ordinal: usize,
    pub identity: Identity,
    pub reach: Reach,
    /// Its kernel is that of all products.
    shader: Shader,
    is_discrete: bool,
    most_binding_bytes: u64,
    device: wgpu::Device,
    queue: wgpu::Queue,
    memory: Arc<Adopted>,
    pipelines: Pipelines,
    idle: Mutex<Vec<Workspace>>,
    /// A discrete card's copies of the present layer's matrices, by their addresses on the host.
    layer_copies: Mutex<HashMap<usize, wgpu::Buffer>>,
    submissions: AtomicUsize,
    failures: AtomicUsize,
    /// The first error that wgpu has reported. Nothing is trusted after it.
    driver_error: Arc<OnceLock<String>>,
    #[cfg(test)]
    faults: Mutex<HashMap<usize, tests::Fault>>,
}

impl Gpu {
    pub fn open(ordinal: usize, kernel: Kernel, reach: Reach) -> Result<Self> {
        Self::open_as(ordinal, kernel, reach, None)
    }

    /// With a `kind`, the GPU's memory is used as if it were of that kind.
    fn open_as(ordinal: usize, kernel: Kernel, reach: Reach, kind: Option<Kind>) -> Result<Self> {
        let adapter = adapters::adapters().into_iter().nth(ordinal).context("it is gone")?;
        let identity = Identity::of(&adapter);
        let limits = adapter.limits();
        let wanted = wgpu::DeviceDescriptor {
            required_features: wgpu::Features::PASSTHROUGH_SHADERS,
            required_limits: limits.clone(),
            ..Default::default()
        };
        let (native, device, queue) = platform::Native::open(&adapter, &wanted)?;
        ensure!(native.offers(kernel), "it has no instruction for {}", kernel.name());
        let driver_error = Arc::new(OnceLock::new());
        let record = Arc::clone(&driver_error);
        device.on_uncaptured_error(Arc::new(move |error| drop(record.set(error.to_string()))));
        let record = Arc::clone(&driver_error);
        device.set_device_lost_callback(move |_, _| drop(record.set("it was lost".into())));
        let is_discrete = kind.unwrap_or(identity.kind) == Kind::Discrete;
        let memory = Arc::new(Adopted::new(native, limits.max_buffer_size));
        let workspace = |_| Workspace::new(&memory, is_discrete.then_some(&device));
        let idle = (0..WORKSPACES).map(workspace).collect::<Result<_>>()?;
        Ok(Self {
            ordinal,
            identity,
            reach,
            shader: Shader {
                kernel,
                format: Format::Int8,
                tile_rows: TILE_ROWS[1],
                is_ceiling: false,
            },
            is_discrete,
            // Tiles count bytes in 32 bits.
            most_binding_bytes: limits.max_storage_buffer_binding_size.min(1 << 31),
            pipelines: Pipelines::new(&device),
            device,
            queue,
            memory,
            idle: Mutex::new(idle),
            layer_copies: Mutex::default(),
            submissions: AtomicUsize::new(0),
            failures: AtomicUsize::new(0),
            driver_error,
            #[cfg(test)]
            faults: Mutex::default(),
        })
    }

    /// The value of `--device` that picks this GPU.
    pub fn flag_value(&self) -> String {
        format!("gpu:{}", self.ordinal)
    }

    pub fn kernel(&self) -> Kernel {
        self.shader.kernel
    }

    /// Lets the GPU use weights where they lie. Those that it may not use are left to the CPU.
    pub fn adopt(&self, all: &mut [&mut Pages]) {
        static NOTED: Once = Once::new();
        if self.is_given_up() {
            return;
        }
        if let Err(error) = self.memory.adopt(all) {
            NOTED.call_once(|| {
                tracing::warn!(
                    "the GPU cannot reach all weights ({error}), so the CPU applies the rest"
                )
            });
        }
    }

    pub fn can_reach(&self, weights: Weights) -> bool {
        let parts = weights.runs().into_iter().flat_map(|run| [Some(run.weights), run.scales]);
        !self.is_given_up() && parts.flatten().all(|part| self.memory.find(part).is_some())
    }

    pub fn is_given_up(&self) -> bool {
        self.failures.load(Relaxed) >= MOST_FAILURES
    }

    /// Makes `products` of one format and width, whose weights it can reach. `fill` writes the terms of all rows, and
    /// says whether they are within the bounds. `take` gets each product's results, row after row.
    ///
    /// `None` means that the caller must make them itself.
    pub fn multiply<R>(
        &self,
        products: &[Product],
        fill: impl FnOnce(&mut [TermPair]) -> bool,
        take: impl FnOnce(&[&[f32]]) -> R,
    ) -> Option<R> {
        let rows = products.iter().map(|product| product.rows.end).max()?;
        let pairs = rows * products[0].weights.blocks();
        let mut end = MOST_TILES;
        let outs = Vec::from_iter(products.iter().map(|product| {
            let start = end;
            end += product.rows.len() * product.weights.outputs();
            start..end
        }));
        if self.is_given_up() || pairs > MOST_PAIRS || end > MOST_TILES + MOST_RESULTS {
            return None;
        }
        let mut workspace = self.idle.lock().expect("no holder panics").pop()?;
        let mut taken = None;
        if fill(workspace.pairs_mut(pairs)) {
            // wgpu panics if it finds the device lost while it waits.
            let submit = AssertUnwindSafe(|| self.submit(&mut workspace, pairs, products, &outs));
            let outcome = catch_unwind(submit).unwrap_or_else(|_| {
                Err(anyhow!("{}", self.driver_error.get_or_init(|| "it was lost".into())))
            });
            if let Err(error) = outcome {
                self.record_failure(&error, workspace);
                return None;
            }
            let results = outs.into_iter().map(|out| &workspace.floats()[out]);
            taken = Some(take(&Vec::from_iter(results)));
        }
        self.idle.lock().expect("no holder panics").push(workspace);
        taken
    }

    fn record_failure(&self, error: &anyhow::Error, workspace: Workspace) {
        // The GPU may yet write there, so those pages are neither used again nor unmapped.
        std::mem::forget(workspace);
        let is_final = self.driver_error.get().is_some() || error.is::<wgpu::PollError>();
        let before = self.failures.fetch_add(if is_final { MOST_FAILURES } else { 1 }, Relaxed);
        let cause =
            Vec::from_iter(format!("{error:#}").split_whitespace().map(String::from)).join(" ");
        let name = &self.identity.name;
        if before >= MOST_FAILURES {
            return;
        }
        let work = if self.is_given_up() {
            "that work again, and all further work"
        } else {
            "that work again"
        };
        tracing::warn!("the {name} has failed: {cause}. The CPU does {work}; no result changes");
    }
}
