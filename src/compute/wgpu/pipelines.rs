//! The shaders as the driver has compiled them, each when it is first needed.

use std::collections::HashMap;
use std::sync::Mutex;

use anyhow::Result;

use super::Gpu;
use super::shaders::{BINDINGS, ENTRY_POINT, Shader, THREADS};

pub struct Pipelines {
    pub bindings: wgpu::BindGroupLayout,
    layout: wgpu::PipelineLayout,
    compiled: Mutex<HashMap<Shader, wgpu::ComputePipeline>>,
}

impl Pipelines {
    pub fn new(device: &wgpu::Device) -> Self {
        let entry = |binding| wgpu::BindGroupLayoutEntry {
            binding,
            visibility: wgpu::ShaderStages::COMPUTE,
            ty: wgpu::BindingType::Buffer {
                ty: wgpu::BufferBindingType::Storage { read_only: binding + 1 < BINDINGS },
                has_dynamic_offset: false,
                min_binding_size: None,
            },
            count: None,
        };
        let bindings = device.create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor {
            label: None,
            entries: &Vec::from_iter((0..BINDINGS).map(entry)),
        });
        let layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(&bindings)],
            ..Default::default()
        });
        Self { bindings, layout, compiled: Mutex::default() }
    }
}

impl Gpu {
    pub(super) fn pipeline(&self, shader: Shader) -> Result<wgpu::ComputePipeline> {
        let mut compiled = self.pipelines.compiled.lock().expect("no holder panics");
        if let Some(pipeline) = compiled.get(&shader) {
            return Ok(pipeline.clone());
        }
        let entry_points = [wgpu::PassthroughShaderEntryPoint {
            name: ENTRY_POINT.into(),
            workgroup_size: (THREADS, 1, 1),
        }];
        let mut source = wgpu::ShaderModuleDescriptorPassthrough {
            entry_points: entry_points[..].into(),
            ..Default::default()
        };
        if cfg!(target_os = "macos") {
            source.msl = Some(shader.msl()?.into());
        } else {
            source.spirv = Some(shader.spirv()?.into());
        }
        // SAFETY: naga has validated the shader, and `Tiling` keeps each tile within its bindings.
        let module = unsafe { self.device.create_shader_module_passthrough(source) };
        let pipeline = self.device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label: None,
            layout: Some(&self.pipelines.layout),
            module: &module,
            entry_point: Some(ENTRY_POINT),
            compilation_options: Default::default(),
            cache: None,
        });
        compiled.insert(shader, pipeline.clone());
        Ok(pipeline)
    }
}
