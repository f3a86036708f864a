//! What wgpu does not offer on Vulkan: buffers in the host's own pages.

use anyhow::{Context, Result, ensure};
use ash::{ext, vk};
use wgpu::hal::api::Vulkan;

use super::shaders::Kernel;

const HOST_PAGES: vk::ExternalMemoryHandleTypeFlags =
    vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

pub fn driver(info: &wgpu::AdapterInfo) -> String {
    format!("{} {}", info.driver, info.driver_info)
}

pub struct Native {
    device: wgpu::Device,
    host_memory: ext::external_memory_host::Device,
    /// A bit for each type of memory that needs no flushing.
    coherent_types: u32,
    has_packed_dots: bool,
    /// The most of the host's memory that the GPU may use.
    pub working_set_bytes: usize,
}

impl Native {
    pub fn open(
        adapter: &wgpu::Adapter,
        wanted: &wgpu::DeviceDescriptor,
    ) -> Result<(Self, wgpu::Device, wgpu::Queue)> {
        // SAFETY: we destroy nothing through it.
        let raw = unsafe { adapter.as_hal::<Vulkan>() }.context("it is not a Vulkan device")?;
        let capabilities = raw.physical_device_capabilities();
        let extension = ext::external_memory_host::NAME;
        ensure!(
            capabilities.supports_extension(extension)
                && capabilities.properties().api_version >= vk::API_VERSION_1_1,
            "its driver cannot use the host's memory (it lacks VK_EXT_external_memory_host)"
        );
        let instance = raw.shared_instance().raw_instance();
        let mut dots = vk::PhysicalDeviceShaderIntegerDotProductFeatures::default();
        let mut features = vk::PhysicalDeviceFeatures2::default().push_next(&mut dots);
        // SAFETY: both calls only fill structures, for a device of this instance.
        let memory = unsafe {
            instance.get_physical_device_features2(raw.raw_physical_device(), &mut features);
            instance.get_physical_device_memory_properties(raw.raw_physical_device())
        };
        // SAFETY: the callback adds an extension that the driver has, and the device is this adapter's.
        let (device, queue) = unsafe {
            let opened = raw.open_with_callback(
                wanted.required_features,
                &wanted.required_limits,
                &wanted.memory_hints,
                Some(Box::new(|arguments| arguments.extensions.push(extension))),
            )?;
            adapter.create_device_from_hal(opened, wanted)?
        };
        let mut coherent_types = 0;
        let mut working_set_bytes = 0;
        for (index, kind) in memory.memory_types_as_slice().iter().enumerate() {
            if kind.property_flags.contains(vk::MemoryPropertyFlags::HOST_COHERENT) {
                coherent_types |= 1 << index;
                let heap_bytes = memory.memory_heaps[kind.heap_index as usize].size as usize;
                working_set_bytes = working_set_bytes.max(heap_bytes);
            }
        }
        let host_memory =
            ext::external_memory_host::Device::new(instance, raw_device(&device).raw_device());
        let has_packed_dots = dots.shader_integer_dot_product == vk::TRUE;
        let native = Self {
            device: device.clone(),
            host_memory,
            coherent_types,
            has_packed_dots,
            working_set_bytes,
        };
        Ok((native, device, queue))
    }

    pub fn offers(&self, kernel: Kernel) -> bool {
        kernel == Kernel::Floats || self.has_packed_dots
    }

    /// # Safety
    /// `start` and the size are whole pages, which stay mapped until the buffer is destroyed.
    pub unsafe fn import(
        &self,
        start: *mut u8,
        wanted: &wgpu::BufferDescriptor,
    ) -> Result<wgpu::Buffer> {
        let guard = raw_device(&self.device);
        let device = guard.raw_device();
        let mut of_pages = vk::MemoryHostPointerPropertiesEXT::default();
        let ask = self.host_memory.fp().get_memory_host_pointer_properties_ext;
        // SAFETY: the call fills one structure, for pages that the caller vouches for.
        unsafe { ask(device.handle(), HOST_PAGES, start.cast(), &mut of_pages) }.result()?;
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HOST_PAGES);
        let usage = vk::BufferUsageFlags::STORAGE_BUFFER
            | vk::BufferUsageFlags::TRANSFER_SRC
            | vk::BufferUsageFlags::TRANSFER_DST;
        let info =
            vk::BufferCreateInfo::default().size(wanted.size).usage(usage).push_next(&mut external);
        // SAFETY: the buffer and its memory either pass to wgpu, which frees them, or are freed here.
        unsafe {
            let buffer = device.create_buffer(&info, None)?;
            let needs = device.get_buffer_memory_requirements(buffer);
            let types = needs.memory_type_bits & of_pages.memory_type_bits & self.coherent_types;
            let bind = || {
                ensure!(types != 0 && needs.size <= wanted.size, "no type of memory suits");
                let mut pages = vk::ImportMemoryHostPointerInfoEXT::default()
                    .handle_type(HOST_PAGES)
                    .host_pointer(start.cast());
                let info = vk::MemoryAllocateInfo::default()
                    .allocation_size(wanted.size)
                    .memory_type_index(types.trailing_zeros())
                    .push_next(&mut pages);
                let memory = device.allocate_memory(&info, None)?;
                let bound = device.bind_buffer_memory(buffer, memory, 0);
                bound.inspect_err(|_| device.free_memory(memory, None))?;
                Ok(memory)
            };
            let memory = bind().inspect_err(|_| device.destroy_buffer(buffer, None))?;
            let raw = wgpu::hal::vulkan::Buffer::from_raw_managed(buffer, memory, 0, wanted.size);
            Ok(self.device.create_buffer_from_hal::<Vulkan>(raw, wanted))
        }
    }

    pub fn release(&self, buffer: &wgpu::Buffer) {
        buffer.destroy();
    }

    /// Vulkan keeps imported pages ready by itself.
    pub fn keep_resident(&self) {}
}

fn raw_device(device: &wgpu::Device) -> impl std::ops::Deref<Target = wgpu::hal::vulkan::Device> {
    // SAFETY: we destroy nothing of wgpu's through it.
    unsafe { device.as_hal::<Vulkan>() }.expect("it was opened on Vulkan")
}
