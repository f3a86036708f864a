//! The GPUs that Metal or Vulkan offers.

use futures_util::FutureExt;
use serde::{Deserialize, Serialize};
use wgpu::{Backends, DeviceType, Instance, InstanceDescriptor, InstanceFlags};

/// In the order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kind {
    Discrete,
    /// A GPU that shares the host's memory.
    Unified,
    Software,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    /// With its version.
    pub driver: String,
    pub kind: Kind,
}

/// Their places in this list are the numbers of `--device gpu:N`. It is empty without a driver.
pub fn adapters() -> Vec<wgpu::Adapter> {
    let backends = Backends::METAL | Backends::VULKAN;
    let instance = Instance::new(InstanceDescriptor {
        backends,
        flags: InstanceFlags::empty(),
        ..InstanceDescriptor::new_without_display_handle()
    });
    instance.enumerate_adapters(backends).now_or_never().unwrap_or_default()
}

impl Identity {
    pub fn of(adapter: &wgpu::Adapter) -> Self {
        let info = adapter.get_info();
        let kind = match info.device_type {
            DeviceType::IntegratedGpu => Kind::Unified,
            DeviceType::Cpu => Kind::Software,
            _ => Kind::Discrete,
        };
        Self { driver: super::platform::driver(&info), name: info.name, kind }
    }
}
