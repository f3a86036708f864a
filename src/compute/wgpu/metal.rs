//! What wgpu does not offer on Metal: buffers in the host's own pages, and keeping them ready for the GPU.

use std::ptr::NonNull;
use std::sync::Mutex;

use anyhow::{Context, Result};
use futures_util::FutureExt;
use objc2::rc::{Retained, autoreleasepool};
use objc2::runtime::{NSObjectProtocol, ProtocolObject};
use objc2::sel;
use objc2_metal::{
    MTLBuffer, MTLDevice, MTLResidencySet, MTLResidencySetDescriptor, MTLResourceOptions,
};
use wgpu::hal::api::Metal;

use super::shaders::Kernel;

/// Metal's compiler is part of the system.
pub fn driver(_: &wgpu::AdapterInfo) -> String {
    format!("Metal of macOS {}", crate::os::system::version())
}

pub struct Native {
    device: wgpu::Device,
    /// macOS takes idle buffers from the GPU within a second, unless they are in such a set. It needs macOS 15.
    residency: Option<Mutex<Residency>>,
    /// The most of the host's memory that the GPU may use.
    pub working_set_bytes: usize,
}

struct Residency {
    set: Retained<ProtocolObject<dyn MTLResidencySet>>,
    has_additions: bool,
}

// SAFETY: a residency set may be used from any thread, one at a time, which its mutex ensures.
unsafe impl Send for Residency {}

impl Native {
    pub fn open(
        adapter: &wgpu::Adapter,
        wanted: &wgpu::DeviceDescriptor,
    ) -> Result<(Self, wgpu::Device, wgpu::Queue)> {
        let opening = adapter.request_device(wanted).now_or_never();
        let (device, queue) = opening.context("it does not open")??;
        let raw = raw_device(&device);
        let residency = raw
            .respondsToSelector(sel!(newResidencySetWithDescriptor:error:))
            .then(|| raw.newResidencySetWithDescriptor_error(&MTLResidencySetDescriptor::new()))
            .and_then(Result::ok)
            .map(|set| Mutex::new(Residency { set, has_additions: false }));
        let working_set_bytes = raw.recommendedMaxWorkingSetSize() as usize;
        Ok((Self { device: device.clone(), residency, working_set_bytes }, device, queue))
    }

    pub fn offers(&self, _: Kernel) -> bool {
        true
    }

    /// # Safety
    /// `start` and the size are whole pages, which stay mapped until the buffer is destroyed.
    pub unsafe fn import(
        &self,
        start: *mut u8,
        wanted: &wgpu::BufferDescriptor,
    ) -> Result<wgpu::Buffer> {
        let start = NonNull::new(start.cast()).context("there are no pages")?;
        // SAFETY: the caller's promise; without a deallocator, the pages stay the caller's.
        let raw = unsafe {
            raw_device(&self.device).newBufferWithBytesNoCopy_length_options_deallocator(
                start,
                wanted.size as usize,
                MTLResourceOptions::StorageModeShared,
                None,
            )
        };
        let raw = raw.context("Metal refuses the pages")?;
        self.with_residency(|residency| {
            residency.set.addAllocation(ProtocolObject::from_ref(&*raw));
            residency.has_additions = true;
        });
        // SAFETY: the buffer is this device's, initialised, and as large as `wanted` says.
        Ok(unsafe {
            let raw = wgpu::hal::metal::Device::buffer_from_raw(raw);
            self.device.create_buffer_from_hal::<Metal>(raw, wanted)
        })
    }

    pub fn release(&self, buffer: &wgpu::Buffer) {
        // SAFETY: we destroy nothing through it.
        if let Some(raw) = unsafe { buffer.as_hal::<Metal>() } {
            let raw: &ProtocolObject<dyn MTLBuffer> = raw.raw_handle();
            self.with_residency(|residency| {
                residency.set.removeAllocation(ProtocolObject::from_ref(raw));
                residency.set.commit();
            });
        }
        buffer.destroy();
    }

    /// Call it before each submission.
    pub fn keep_resident(&self) {
        self.with_residency(|residency| {
            if std::mem::take(&mut residency.has_additions) {
                residency.set.commit();
            }
            residency.set.requestResidency();
        });
    }

    fn with_residency(&self, work: impl FnOnce(&mut Residency)) {
        if let Some(residency) = &self.residency {
            autoreleasepool(|_| work(&mut residency.lock().expect("no holder panics")));
        }
    }
}

fn raw_device(device: &wgpu::Device) -> Retained<ProtocolObject<dyn MTLDevice>> {
    // SAFETY: we destroy nothing of wgpu's through it.
    unsafe { device.as_hal::<Metal>() }.expect("it was opened on Metal").raw_device().clone()
}
